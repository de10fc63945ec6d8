version: 1
packages: ['@openai/codex']
endpoints:
  - keys: [CODEX_API_KEY, OPENAI_API_KEY]
    url_env: OPENAI_BASE_URL
    upstream: https://api.openai.com/v1
    routes:
      - POST /responses
      - POST /responses/compact
      - POST /responses/input_tokens
      - GET /models
      - GET /models/*
    env: {CODEX_API_KEY: '${key}'}
    home:
      .codex/config.toml:   # its built-in provider ignores OPENAI_BASE_URL
        model_provider: sandboxrun
        model_providers:
          sandboxrun: {name: OpenAI through sandboxrun, base_url: '${url}', env_key: CODEX_API_KEY, wire_api: responses}
provider:
  file: .codex/config.toml
  layer: {options: [--profile, -p], file: '.codex/${name}.config.toml'}
  name: model_provider
  usual: [openai]
  tables: model_providers
login:
  command: [codex, login, --device-auth]
  file: .codex/auth.json
  sign_in_hosts: [chatgpt.com, auth.openai.com]
  claims: [email, 'https://api.openai.com/auth', 'https://api.openai.com/profile']
  keys:
    - field: tokens.access_token
      model:
        - host: chatgpt.com
          methods: [POST]
          paths: &conversation [/backend-api/codex/responses, /backend-api/codex/responses/compact]
        - {host: '*.chatgpt.com', methods: [POST], paths: *conversation}   # a workspace can have a host of its own
      account:
        - host: chatgpt.com
          methods: [GET]
          paths: [/backend-api/codex/models, /backend-api/wham/usage, /backend-api/wham/accounts/check,
            /backend-api/wham/settings/user, /backend-api/wham/config/bundle]
        - {host: '*.chatgpt.com', methods: [GET], paths: [/backend-api/codex/models]}
      refresh:
        url: https://auth.openai.com/oauth/token
        format: json
        fields: {client_id: app_EMoamEEZ73f0CkXaXp7hrann, refresh_reason: proactive_expiry}
        saves: {access_token: tokens.access_token, refresh_token: tokens.refresh_token, id_token: tokens.id_token}
    - field: OPENAI_API_KEY
      model: [{host: api.openai.com, methods: [POST], paths: [/v1/responses, /v1/responses/compact]}]
      account: [{host: api.openai.com, methods: [GET], paths: [/v1/models]}]
quiet_hosts: [raw.githubusercontent.com]   # for its announcements
env:
  set: {npm_config_update_notifier: 'false'}
home:
  .codex/config.toml:
    model_provider: openai
    sandbox_mode: danger-full-access
    approval_policy: never
    check_for_update_on_startup: false
    cli_auth_credentials_store: file
    analytics: {enabled: false}
    feedback: {enabled: false}
    features:
      plugins: false
      apps: false
      statsig_gates: false   # it would ask ab.chatgpt.com at every start
      daemon_auto_start: false   # its daemon cannot start under Landlock
      enable_request_compression: false   # the guard cannot read zstd
    tui: {show_tooltips: false, resume_cwd: current}   # under Landlock the last working folder is gone
    projects:
      ${repo}: {trust_level: trusted}
      ${cwd}: {trust_level: trusted}
etc:
  codex/managed_config.toml: {sandbox_mode: danger-full-access}
folder: .codex
carry:
  - file: .codex/config.toml
    keys: &carried [model, review_model, model_reasoning_effort, model_reasoning_summary, model_verbosity,
      tui.status_line, tui.keymap]
    servers: [mcp_servers]
    outside: &outside [model_provider, model_providers]
  - {file: .codex/*.config.toml, keys: *carried, servers: [mcp_servers], outside: *outside}   # for --profile
  - {file: .codex/rules/*.rules, statements: '^(?!prefix_rule)|forbidden'}
server_keys: [command, args, env, env_vars, cwd, url, http_headers, enabled, enabled_tools, disabled_tools,
  startup_timeout_sec, tool_timeout_sec]
instructions: .codex/AGENTS.md
share: [.codex/skills, .codex/prompts, .agents/skills]
sessions: [.codex/sessions]
resume_hint: add --all to `resume`
unchanged_hint: if it was meant to edit, check --sandbox and sandbox_mode in .codex/config.toml
resume: [resume, --last, --all, --include-non-interactive]
headless: [exec, e, review, agents, app-server, apply, archive, cloud, --cloud, completion, debug, delete, doctor,
  exec-server, features, help, login, logout, mcp, mcp-server, migrate-nfs-db, migrate-rollouts, plugin, queue,
  remote-control, sandbox, unarchive, update]
turns:
  signals_start: true
  home:
    .codex/config.toml:
      hooks:
        UserPromptSubmit: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" start', timeout: 86400}]}]
        Stop: [{hooks: [{type: command, command: 'bash "$SANDBOXRUN_TURN_HOOK" end', timeout: 86400}]}]
        state:   # it runs only trusted hooks. After an edit of one, trust it with /hooks and copy its new hash here
          ${home}/.codex/config.toml:user_prompt_submit:0:0:
            trusted_hash: sha256:02d1b14eb01d3936ea0970fab24503575cbf4b27c43a5879172e4f3b1ecabe92
          ${home}/.codex/config.toml:stop:0:0:
            trusted_hash: sha256:f7a3f1db3cfd92a4e2bc93f421e1d6b9f897bb6d10b93d71d6d6a46a0d7fa70a
  to_person: {systemMessage: '${text}'}
  to_agent: {decision: block, reason: '${text}'}
