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
login:
  command: [codex, login, --device-auth]
  file: .codex/auth.json
  tokens: [id_token, access_token, refresh_token, last_refresh]
  hosts: [chatgpt.com, auth.openai.com]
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
    features: {plugins: false, apps: false}
    tui: {show_tooltips: false}
    projects:
      ${repo}: {trust_level: trusted}
      ${cwd}: {trust_level: trusted}
instructions: .codex/AGENTS.md
share: [.codex/skills, .codex/prompts, .agents/skills]
sessions: [.codex/sessions]
resume_hint: add --all to `resume`
unchanged_hint: if it was meant to edit, check --sandbox and sandbox_mode in .codex/config.toml
