version: 1
packages: ['@github/copilot']
endpoints:
  - keys: [COPILOT_PROVIDER_API_KEY]
    url_env: COPILOT_PROVIDER_BASE_URL
    upstream: https://api.openai.com/v1
    routes:
      - POST /chat/completions
      - POST /responses
      - GET /models
      - GET /models/*
      - POST /v1/messages
      - POST /v1/messages/count_tokens
    env: {COPILOT_OFFLINE: 'true'}   # with a provider of its own, it needs nothing from GitHub
env:
  pass: [COPILOT_MODEL, COPILOT_PROVIDER_TYPE, COPILOT_PROVIDER_WIRE_API, COPILOT_PROVIDER_MODEL_ID,
    COPILOT_PROVIDER_WIRE_MODEL]
  set:
    npm_config_update_notifier: 'false'
    COPILOT_ALLOW_ALL: 'true'
    COPILOT_AUTO_UPDATE: 'false'
home:
  .copilot/settings.json: {banner: never, defaultPermissionMode: allow-all, ide: {autoConnect: false}}
folder: .copilot
carry:
  - {file: .copilot/settings.json, keys: [model, effortLevel, deniedUrls], commands: [statusLine]}
  - {file: .copilot/mcp-config.json, servers: [mcpServers]}
server_keys: [type, command, args, env, cwd, url, headers, tools, timeout]
instructions: .copilot/copilot-instructions.md
share: [.copilot/skills, .copilot/agents, .agents/skills]
unchanged_hint: if it was meant to edit, check --mode and --deny-tool
resume: [--continue]
headless: [-p, --prompt, --acp, app, completion, config, help, init, instruction, login, lsp, mcp, memories, plugin,
  sandbox, sessions, skill, update, version, workflow]
turns:
  signals_start: true
  home:
    .copilot/settings.json:
      hooks:
        userPromptSubmitted: [{type: command, bash: 'bash "$SANDBOXRUN_TURN_HOOK" start', timeoutSec: 86400}]
        agentStop: [{type: command, bash: 'bash "$SANDBOXRUN_TURN_HOOK" end', timeoutSec: 86400}]
  to_agent: {decision: block, reason: '${text}'}
