version: 1
packages: ['@anthropic-ai/claude-code']
endpoints:
  - keys: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_CODE_OAUTH_TOKEN]
    url_env: ANTHROPIC_BASE_URL
    upstream: https://api.anthropic.com
    routes:
      - POST /v1/messages
      - POST /v1/messages/count_tokens
      - GET /v1/models
      - GET /v1/models/*
    home:
      .claude.json:
        customApiKeyResponses: {approved: ['${key_tail}']}
  # With SKIP, the user's own gateway signs.
  - when: [CLAUDE_CODE_USE_BEDROCK, CLAUDE_CODE_SKIP_BEDROCK_AUTH]
    sign: none
    keys: [ANTHROPIC_AUTH_TOKEN, AWS_BEARER_TOKEN_BEDROCK]
    url_env: &bedrock_urls [ANTHROPIC_BEDROCK_BASE_URL, AWS_ENDPOINT_URL_BEDROCK_RUNTIME]
    upstream: &bedrock https://bedrock-runtime.${region}.amazonaws.com
    values: &bedrock_values {region: [AWS_REGION, AWS_DEFAULT_REGION]}
    defaults: {region: us-east-1}
    routes: &bedrock_routes
      - POST /model/*/invoke
      - POST /model/*/invoke-with-response-stream
      - POST /model/*/count-tokens
      - GET /inference-profiles
      - GET /inference-profiles/*
    env: &bedrock_env {CLAUDE_CODE_USE_BEDROCK: '1', CLAUDE_CODE_SKIP_BEDROCK_AUTH: '1', AWS_REGION: '${region}'}
  - when: [CLAUDE_CODE_USE_BEDROCK]
    sign: aws
    keys: [AWS_BEARER_TOKEN_BEDROCK]
    url_env: *bedrock_urls
    upstream: *bedrock
    values: *bedrock_values
    defaults: {region: us-east-1}
    routes: *bedrock_routes
    env: *bedrock_env
  - when: [CLAUDE_CODE_USE_VERTEX, CLAUDE_CODE_SKIP_VERTEX_AUTH]
    sign: none
    keys: [ANTHROPIC_AUTH_TOKEN]
    url_env: ANTHROPIC_VERTEX_BASE_URL
    upstream: &vertex https://${region}-aiplatform.googleapis.com/v1
    values: &vertex_values
      region: [CLOUD_ML_REGION]
      project: [ANTHROPIC_VERTEX_PROJECT_ID, GOOGLE_CLOUD_PROJECT, GCLOUD_PROJECT]
    defaults: {region: us-east5}
    routes: &vertex_routes
      - POST /projects/${project}/locations/*/publishers/anthropic/models/*:rawPredict
      - POST /projects/${project}/locations/*/publishers/anthropic/models/*:streamRawPredict
    env: &vertex_env
      CLAUDE_CODE_USE_VERTEX: '1'
      CLAUDE_CODE_SKIP_VERTEX_AUTH: '1'
      CLOUD_ML_REGION: ${region}
      ANTHROPIC_VERTEX_PROJECT_ID: ${project}
  - when: [CLAUDE_CODE_USE_VERTEX]
    sign: google
    keys: []
    url_env: ANTHROPIC_VERTEX_BASE_URL
    upstream: *vertex
    upstreams:
      global: https://aiplatform.googleapis.com/v1
      us: https://aiplatform.us.rep.googleapis.com/v1
      eu: https://aiplatform.eu.rep.googleapis.com/v1
    values: *vertex_values
    defaults: {region: us-east5}
    routes: *vertex_routes
    env: *vertex_env
  - when: [CLAUDE_CODE_USE_FOUNDRY]
    keys: [ANTHROPIC_FOUNDRY_API_KEY, ANTHROPIC_FOUNDRY_AUTH_TOKEN]
    url_env: ANTHROPIC_FOUNDRY_BASE_URL
    upstream: https://${resource}.services.ai.azure.com/anthropic
    values: {resource: [ANTHROPIC_FOUNDRY_RESOURCE]}
    routes: [POST /v1/messages, POST /v1/messages/count_tokens]
    env: {CLAUDE_CODE_USE_FOUNDRY: '1'}
provider:
  file: .claude/settings.json
  env: env
  unserved: [CLAUDE_CODE_USE_MANTLE, CLAUDE_CODE_USE_ANTHROPIC_AWS, CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD,
    CLAUDE_CODE_USE_GATEWAY]
headers_env: ANTHROPIC_CUSTOM_HEADERS
login:
  command: [claude, auth, login]
  file: .claude/.credentials.json
  sign_in_hosts: [api.anthropic.com, platform.claude.com, claude.ai, claude.com, console.anthropic.com]
  keys:
    - field: claudeAiOauth.accessToken
      model:
        - {host: api.anthropic.com, methods: [POST], paths: [/v1/messages, /v1/messages/count_tokens]}
      account:
        - host: api.anthropic.com
          methods: [GET]
          paths: [/v1/models, /v1/models/*, /api/oauth/profile, /api/oauth/usage, /api/claude_code/policy_limits,
            /api/claude_code/settings]
      refresh:
        url: https://platform.claude.com/v1/oauth/token
        format: json
        fields: {client_id: 9d1c250a-e61b-44d9-88ed-5944d1962f5e}
        saves: {access_token: claudeAiOauth.accessToken, refresh_token: claudeAiOauth.refreshToken}
        expires: claudeAiOauth.expiresAt
env:
  pass: [ANTHROPIC_MODEL, ANTHROPIC_DEFAULT_HAIKU_MODEL, ANTHROPIC_DEFAULT_SONNET_MODEL, ANTHROPIC_DEFAULT_OPUS_MODEL]
  set:
    npm_config_update_notifier: 'false'
    IS_SANDBOX: '1'   # lets it skip permission prompts as root
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: '1'
    CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: '1'
home:
  .claude/settings.json:
    permissions: {defaultMode: bypassPermissions}
    skipDangerousModePermissionPrompt: true
  .claude.json:
    hasCompletedOnboarding: true
    hasSeenAutoDefaultNudge: true   # or it asks whether to change its permission mode
    projects:
      ${repo}: {hasTrustDialogAccepted: true}
etc:
  claude-code/managed-settings.json: {sandbox: {enabled: false}}
folder: .claude
carry:
  - file: .claude/settings.json
    keys: [model, effortLevel, alwaysThinkingEnabled, outputStyle, editorMode, env.ANTHROPIC_MODEL,
      env.ANTHROPIC_DEFAULT_HAIKU_MODEL, env.ANTHROPIC_DEFAULT_SONNET_MODEL, env.ANTHROPIC_DEFAULT_OPUS_MODEL,
      permissions.deny, disabledMcpjsonServers]
    commands: [statusLine]
    outside: [env.CLAUDE_CODE_USE_BEDROCK, env.CLAUDE_CODE_USE_VERTEX, env.CLAUDE_CODE_USE_FOUNDRY, env.AWS_PROFILE,
      env.AWS_REGION, env.AWS_BEARER_TOKEN_BEDROCK, env.CLOUD_ML_REGION, env.ANTHROPIC_VERTEX_PROJECT_ID,
      env.ANTHROPIC_FOUNDRY_RESOURCE, env.ANTHROPIC_FOUNDRY_API_KEY, env.ANTHROPIC_BASE_URL, env.ANTHROPIC_API_KEY,
      env.ANTHROPIC_AUTH_TOKEN, env.CLAUDE_CODE_OAUTH_TOKEN, env.ANTHROPIC_CUSTOM_HEADERS]
  - {file: .claude/keybindings.json, keys: [bindings]}
  - file: .claude.json
    state: true
    keys: [editorMode, 'projects.${repo}.disabledMcpServers']
    servers: [mcpServers, 'projects.${repo}.mcpServers']
server_keys: [type, command, args, env, url, headers, timeout]
instructions: .claude/CLAUDE.md
share: [.claude/skills, .claude/agents, .claude/commands, .claude/rules, .claude/output-styles]
sessions: [.claude/projects]
sessions_by_cwd: true
discard: [/.claude/settings.local.json, '**/.claude/.cc-writes/']
unchanged_hint: if it was meant to edit, check --permission-mode and the permissions in .claude/settings.json
resume: [--continue]
headless: [-p, --print, --bg, --background, --cloud, --desktop, accept-program, agents, attach, auth, auto-mode, doctor,
  gateway, import, install, kill, logs, mcp, plugin, plugins, purge, respawn, rm, setup-token, stop, ultrareview,
  update, upgrade]
turns:
  signals_start: true
  etc:
    claude-code/managed-settings.json: {disableAllHooks: false}
  home:
    .claude/settings.json:
      hooks:
        UserPromptSubmit: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" start', timeout: 86400}]}]
        Stop: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" end', timeout: 86400}]}]
  to_person: {systemMessage: '${text}'}
  to_agent: {decision: block, reason: '${text}'}
