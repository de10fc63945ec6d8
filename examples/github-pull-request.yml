# Save as .github/workflows/agent.yml. Replace OWNER/sandboxrun@COMMIT with where you keep sandboxrun.
name: agent
on:
  workflow_dispatch:
    inputs:
      prompt:
        description: What should the agent do?
        required: true
permissions: {}

jobs:
  agent: # holds the model's key, and no token that can write
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    outputs:
      outcome: ${{ steps.agent.outputs.outcome }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - uses: actions/setup-node@v5
        with:
          node-version: 26
      - run: npm install --global @anthropic-ai/claude-code
      - id: agent
        uses: OWNER/sandboxrun@COMMIT
        env:
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          PROMPT: ${{ inputs.prompt }}
        with:
          policy: ./sandboxrun.yaml
          command: claude -p "$PROMPT"
      - if: steps.agent.outputs.bundle != ''
        uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: ${{ steps.agent.outputs.bundle }}
          retention-days: 1

  propose: # can write, and runs no agent
    needs: agent
    if: needs.agent.outputs.outcome == 'promoted'
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - uses: actions/download-artifact@v5
        with:
          name: bundle
          path: ${{ runner.temp }}/incoming
      - id: judge
        uses: OWNER/sandboxrun@COMMIT
        with:
          policy: ./sandboxrun.yaml
          bundle: ${{ runner.temp }}/incoming/run.bundle
      - name: Open a pull request
        if: steps.judge.outputs.outcome == 'promoted'
        env:
          GH_TOKEN: ${{ github.token }}
          PROMPT: ${{ inputs.prompt }}
        run: |
          branch="agent/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          git switch --create "$branch"
          git add --all
          git -c user.name=agent -c user.email=agent@example.com commit --message "Apply the agent's changes"
          gh auth setup-git
          git push origin "$branch"
          gh pr create --base "$GITHUB_REF_NAME" --head "$branch" --title "Changes by the agent" --body "$PROMPT"
