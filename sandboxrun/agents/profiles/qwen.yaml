version: 1
packages: ['@qwen-code/qwen-code']
endpoints:
  - keys: [OPENAI_API_KEY]
    url_env: OPENAI_BASE_URL
    upstream: https://api.openai.com/v1
    routes:
      - POST /chat/completions
      - POST /responses
      - GET /models
      - GET /models/*
      - GET /props   # it asks a local server for the size of its context
    home:
      .qwen/settings.json:
        security: {auth: {selectedType: openai}}
env:
  pass: [OPENAI_MODEL, QWEN_MODEL]
  set:
    npm_config_update_notifier: 'false'
    QWEN_CODE_SUPPRESS_YOLO_WARNING: '1'
    QWEN_SANDBOX: 'false'   # outranks a repository's settings
home:
  .qwen/settings.json:
    tools: {approvalMode: yolo}
    security: {folderTrust: {enabled: false}}
    general: {enableAutoUpdate: false}
    privacy: {usageStatisticsEnabled: false}
    ide: {hasSeenNudge: true}
folder: .qwen
carry:
  - file: .qwen/settings.json
    keys: [model.name, permissions.deny, tools.exclude, tools.disabled, tools.core, mcp.allowed, mcp.excluded,
      general.vimMode]
    commands: [ui.statusLine]
    servers: [mcpServers]
server_keys: [type, command, args, env, cwd, url, httpUrl, headers, timeout, includeTools, excludeTools]
instructions: .qwen/QWEN.md
share: [.qwen/skills, .qwen/commands, .qwen/agents, .agents/skills]
sessions: [.qwen/projects]
discard: ['**/.qwen/settings.json.write-*', '**/.qwen/settings.json.orig']
inserts:
  settings.json: ",\n  \"$version\": 4"
unchanged_hint: if it was meant to edit, check --approval-mode and .qwen/settings.json
resume: [--continue]
headless: [-p, --prompt, -l, --list-extensions, --acp, agents, attach, auth, autofix-pr, backup, batch, board, channel,
  daemon, extensions, hooks, mcp, memory, review, sandbox, serve, sessions, update, worker]
turns:
  signals_start: true
  home:
    .qwen/settings.json:
      hooks:   # it reads a timeout of 1000 or more as milliseconds
        UserPromptSubmit: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" start', timeout: 86400000}]}]
        Stop: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" end', timeout: 86400000}]}]
  to_person: {systemMessage: '${text}'}
  to_agent: {decision: block, reason: '${text}'}
