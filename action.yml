name: sandboxrun
description: Run a coding agent on a private view of the checkout, and land its changes only if a policy allows them
inputs:
  policy:
    description: A policy's path, or the name of a shipped one. Left out, the default policy applies.
    default: ""
  command:
    description: The program and its arguments, quoted as for a shell. The word $NAME is that variable's value.
    default: ""
  bundle:
    description: In place of a command, the path of another job's bundle, to judge afresh and land.
    default: ""
outputs:
  outcome:
    description: promoted, unchanged, failed, refused, held, conflict, denied, stopped or error
    value: ${{ steps.run.outputs.outcome }}
  report:
    description: The path of the JSON report
    value: ${{ steps.run.outputs.report }}
  bundle:
    description: The path of the bundle. Empty unless the command's changes were promoted or held.
    value: ${{ steps.run.outputs.bundle }}
runs:
  using: composite
  steps:
    - name: Install sandboxrun
      shell: bash
      run: |
        "$GITHUB_ACTION_PATH/bin/setup" "$RUNNER_TEMP/sandboxrun-venv" requirements.lock
    - name: Run sandboxrun
      id: run
      shell: bash
      env:
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_BUNDLE: ${{ inputs.bundle }}
      run: |
        exec "$RUNNER_TEMP/sandboxrun-venv/bin/python" -I -m sandboxrun.cli.action
