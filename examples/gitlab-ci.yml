# Save as .gitlab-ci.yml. In the project's CI/CD variables, set:
#   SANDBOXRUN_SOURCE   where uv finds sandboxrun, such as git+https://HOST/OWNER/sandboxrun@COMMIT
#   ANTHROPIC_API_KEY   scoped to the environment `agent`
#   PUSH_TOKEN          a project access token with write_repository, scoped to the environment `propose`
# Then start a pipeline by hand, with PROMPT.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "web" && $PROMPT

stages: [agent, propose]

default:
  image: node:26
  before_script:
    - apt-get update && apt-get install --yes bubblewrap pipx
    - pipx run uv tool install --python 3.15 "$SANDBOXRUN_SOURCE"
    - export PATH="$PATH:$HOME/.local/bin"

agent:
  stage: agent
  environment: {name: agent, action: prepare}
  script:
    - npm install --global @anthropic-ai/claude-code
    - git remote remove origin # its URL holds the job's token
    - sandboxrun --policy ./sandboxrun.yaml -- claude -p "$PROMPT"
    - sandboxrun export last -o /tmp/run.bundle
    - mv -T /tmp/run.bundle run.bundle
  artifacts:
    paths: [run.bundle]
    expire_in: 1 day

propose:
  stage: propose
  environment: {name: propose, action: prepare}
  script:
    - mv run.bundle /tmp/run.bundle
    - sandboxrun import /tmp/run.bundle --policy ./sandboxrun.yaml
    - git add --all
    - git -c user.name=agent -c user.email=agent@example.com commit --message "Apply the agent's changes"
    - >-
      git push -o merge_request.create -o "merge_request.target=$CI_COMMIT_REF_NAME"
      "https://agent:$PUSH_TOKEN@$CI_SERVER_FQDN/$CI_PROJECT_PATH.git" "HEAD:refs/heads/agent/$CI_PIPELINE_ID"
