version: 1
packages: ['@google/gemini-cli']
endpoints:
  - keys: [GEMINI_API_KEY, GOOGLE_API_KEY]
    url_env: GOOGLE_GEMINI_BASE_URL
    upstream: https://generativelanguage.googleapis.com
    routes:
      - POST /v1*/models/*:generateContent
      - POST /v1*/models/*:streamGenerateContent
      - POST /v1*/models/*:countTokens
      - GET /v1*/models
      - GET /v1*/models/*
    env: {GEMINI_API_KEY: '${key}'}
    home:
      .gemini/settings.json:
        security: {auth: {selectedType: gemini-api-key}}
  - when: [GOOGLE_GENAI_USE_VERTEXAI]
    keys: [GOOGLE_API_KEY]
    url_env: GOOGLE_VERTEX_BASE_URL
    upstream: https://aiplatform.googleapis.com
    routes:
      - POST /v1*/publishers/google/models/*:generateContent
      - POST /v1*/publishers/google/models/*:streamGenerateContent
      - POST /v1*/publishers/google/models/*:countTokens
    env: {GOOGLE_GENAI_USE_VERTEXAI: 'true', GOOGLE_CLOUD_PROJECT: ''}
    home:
      .gemini/settings.json:
        security: {auth: {selectedType: vertex-ai}}
provider:
  file: .gemini/settings.json
  name: security.auth.selectedType
  usual: [oauth-personal, gemini-api-key, gateway]
  names: {vertex-ai: GOOGLE_GENAI_USE_VERTEXAI}
login:
  command: [gemini]
  file: .gemini/oauth_creds.json
  sign_in_hosts: [cloudcode-pa.googleapis.com, oauth2.googleapis.com, accounts.google.com, www.googleapis.com]
  keys:
    - field: access_token
      model:
        - host: cloudcode-pa.googleapis.com
          methods: [POST]
          paths: ['/v1internal:generateContent', '/v1internal:streamGenerateContent', '/v1internal:countTokens']
      account:
        - host: cloudcode-pa.googleapis.com
          methods: [POST]
          paths: ['/v1internal:loadCodeAssist', '/v1internal:onboardUser', '/v1internal:retrieveUserQuota',
            '/v1internal:listExperiments', '/v1internal:fetchAdminControls', '/v1internal:recordCodeAssistMetrics']
        - {host: oauth2.googleapis.com, methods: [POST], paths: [/tokeninfo]}
        - {host: www.googleapis.com, methods: [GET], paths: [/oauth2/v2/userinfo]}
      refresh:
        url: https://oauth2.googleapis.com/token
        fields:   # gemini's own, which are public as those of every installed application are
          client_id: 681255809395-oo8ft2oprdrnp9e3aqf6av3hmdib135j.apps.googleusercontent.com
          client_secret: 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
        saves: {access_token: access_token, refresh_token: refresh_token, id_token: id_token}
        expires: expiry_date
env:
  pass: [GEMINI_MODEL, GOOGLE_CLOUD_PROJECT]
  set:
    npm_config_update_notifier: 'false'
    GEMINI_CLI_TRUST_WORKSPACE: 'true'
    GEMINI_SANDBOX: 'false'   # outranks a repository's settings
    NO_BROWSER: 'true'
home:
  .gemini/settings.json:
    security: {auth: {selectedType: oauth-personal}, folderTrust: {enabled: false}}
    general: {defaultApprovalMode: auto_edit, enableAutoUpdate: false, enableAutoUpdateNotification: false}
    privacy: {usageStatisticsEnabled: false}
    ide: {hasSeenNudge: true}
  .gemini/policies/sandboxrun.toml:   # no setting stands for --yolo
    rule:
      - {toolName: '*', decision: allow, priority: 0, allowRedirection: true, modes: [default, autoEdit]}
folder: .gemini
carry:
  - file: .gemini/settings.json
    keys: [model.name, tools.exclude, tools.core, mcp.allowed, mcp.excluded, ui.footer, ui.hideFooter, general.vimMode]
    servers: [mcpServers]
  - {file: .gemini/policies/*.toml, keys: [rule], unasked: {ask_user: allow}}
  - {file: .gemini/keybindings.json, whole: true}
server_keys: [type, command, args, env, cwd, url, httpUrl, headers, timeout, includeTools, excludeTools]
instructions: .gemini/GEMINI.md
share: [.gemini/skills, .gemini/commands, .gemini/agents, .agents/skills]
unchanged_hint: if it was meant to edit, check --approval-mode and .gemini/settings.json
resume: [--resume, latest]
headless: [-p, --prompt, -l, --list-extensions, --list-models, --list-sessions, --delete-session, --acp,
  --experimental-acp, extension, extensions, gemma, hook, hooks, mcp, models, skill, skills]
turns:
  signals_start: true
  home:
    .gemini/settings.json:   # it ignores system settings unless root owns them
      hooks:
        BeforeAgent:
          - hooks: [{name: sandboxrun, type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" start', timeout: 86400000}]
        AfterAgent:
          - hooks: [{name: sandboxrun, type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" end', timeout: 86400000}]
  to_person: {systemMessage: '${text}'}
  to_agent: {decision: block, reason: '${text}'}
