version: 1
packages: [opencode-ai]
endpoints:
  - keys: [ANTHROPIC_API_KEY]
    url_env: ANTHROPIC_BASE_URL
    upstream: https://api.anthropic.com
    path: /v1
    routes:
      - POST /v1/messages
      - POST /v1/messages/count_tokens
      - GET /v1/models
      - GET /v1/models/*
  - keys: [OPENAI_API_KEY]
    url_env: OPENAI_BASE_URL
    upstream: https://api.openai.com/v1
    routes:
      - POST /chat/completions
      - POST /responses
      - POST /responses/compact
      - POST /responses/input_tokens
      - GET /models
      - GET /models/*
  - keys: [GEMINI_API_KEY, GOOGLE_GENERATIVE_AI_API_KEY]
    url_env: GOOGLE_GEMINI_BASE_URL
    upstream: https://generativelanguage.googleapis.com
    path: /v1beta
    routes:
      - POST /v1beta/models/*:generateContent
      - POST /v1beta/models/*:streamGenerateContent
      - POST /v1beta/models/*:countTokens
      - GET /v1beta/models
      - GET /v1beta/models/*
    env:
      GOOGLE_GENERATIVE_AI_API_KEY: ${key}
      OPENCODE_CONFIG_CONTENT: '{"provider": {"google": {"options": {"baseURL": "${url}"}}}}'
login:
  command: [opencode, auth, login]
  file: .local/share/opencode/auth.json
  sign_in_hosts: [opencode.ai, chatgpt.com, auth.openai.com, api.githubcopilot.com, github.com]
  claims: [email, 'https://api.openai.com/auth']
  keys:
    - field: openai.access
      model: [{host: chatgpt.com, methods: [POST], paths: [/backend-api/codex/responses]}]
      refresh:
        url: https://auth.openai.com/oauth/token
        fields: {client_id: app_EMoamEEZ73f0CkXaXp7hrann}
        saves: {access_token: openai.access, refresh_token: openai.refresh}
        expires: openai.expires
    - field: github-copilot.access
      model: [{host: api.githubcopilot.com, methods: [POST], paths: [/chat/completions, /responses, /v1/messages]}]
      account: [{host: api.githubcopilot.com, methods: [GET], paths: [/models]}]
    - field: opencode.key
      model:
        - host: opencode.ai
          methods: [POST]
          paths: [/zen/v1/chat/completions, /zen/v1/responses, /zen/v1/messages, /zen/v1/models/*]
    - field: opencode-go.key
      model: [{host: opencode.ai, methods: [POST], paths: [/zen/go/v1/chat/completions, /zen/go/v1/messages]}]
    - field: anthropic.key
      model: [{host: api.anthropic.com, methods: [POST], paths: [/v1/messages]}]
    - field: openai.key
      model: [{host: api.openai.com, methods: [POST], paths: [/v1/responses, /v1/chat/completions]}]
    - field: google.key
      model:
        - host: generativelanguage.googleapis.com
          methods: [POST]
          paths: ['/v1beta/models/*:generateContent', '/v1beta/models/*:streamGenerateContent']
    - field: openrouter.key
      model: [{host: openrouter.ai, methods: [POST], paths: [/api/v1/chat/completions]}]
env:
  set:
    npm_config_update_notifier: 'false'
    OPENCODE_DISABLE_AUTOUPDATE: 'true'
    OPENCODE_DISABLE_MODELS_FETCH: 'true'
    OPENCODE_DISABLE_LSP_DOWNLOAD: 'true'
home:
  .config/opencode/config.json:   # it reads this first, so the user's deny rules come on top
    $schema: https://opencode.ai/config.json
    permission: {external_directory: {'*': allow}, doom_loop: allow}
  # With these two it does not fetch its plugin kit from npm at each start.
  .config/opencode/node_modules/.package-lock.json: {}
  .config/opencode/package-lock.json:
    packages: {'': {dependencies: {'@opencode-ai/plugin': '*'}}}
folder: .config/opencode
carry:
  - file: .config/opencode/opencode.json
    keys: &carried [model, small_model, permission, tools, keybinds, agent.*.model, agent.*.permission, agent.*.tools]
    servers: [mcp]
    unasked: {ask: allow}
  - {file: .config/opencode/opencode.jsonc, keys: *carried, servers: [mcp], unasked: {ask: allow}}
  - {file: .config/opencode/tui.json, keys: [keybinds]}
  - {file: .config/opencode/tui.jsonc, keys: [keybinds]}
server_keys: [type, command, environment, cwd, url, headers, enabled, timeout]
instructions: .config/opencode/AGENTS.md
share:
  - .config/opencode/skills
  - .config/opencode/agents
  - .config/opencode/commands
  - .claude/CLAUDE.md
  - .claude/skills
  - .agents/skills
discard: ['**/.opencode/.gitignore', '**/.opencode/package.json', '**/.opencode/package-lock.json', '**/.opencode/bun.lock']
inserts:
  opencode.json: &schema "\n  \"$schema\": \"https://opencode.ai/config.json\","
  opencode.jsonc: *schema
unchanged_hint: if it was meant to edit, check --agent and the permissions in opencode.json
resume: [--continue]
headless: [run, acp, agent, attach, auth, completion, db, debug, export, github, import, mcp, models, plug, plugin,
  providers, serve, session, stats, uninstall, upgrade, web]
turns:
  signals_start: true
  files:
    .config/opencode/plugins/sandboxrun.js: |
      export const Turns = async ({ client, $ }) => {
        const working = new Set(), told = new Set(), settings = new Map()
        let latest = Promise.resolve()
        // Nothing waits for an event's handler, so a new prompt has to wait here for the answer to the last turn.
        const signal = (word) =>
          (latest = latest.then(() => $`bash ${process.env.SANDBOXRUN_TURN_HOOK} ${word} < /dev/null`.nothrow().text()))
        return {
          "chat.message": async ({ sessionID: id }, { message }) => {
            if ((await client.session.get({ path: { id } })).data?.parentID) return // a subagent
            settings.set(id, { agent: message.agent, model: message.model })
            if (!told.delete(id)) await signal("start")
            working.add(id)
          },
          event: async ({ event: { type, properties } }) => {
            const id = properties?.sessionID
            if (type === "session.error" && properties.error?.name === "MessageAbortedError") working.delete(id)
            if (type !== "session.idle" || !working.delete(id)) return
            const { person, agent } = JSON.parse((await signal("end")) || "{}")
            if (person) await client.tui.showToast({ body: { message: person, variant: "info", duration: 15000 } })
            if (!agent) return
            told.add(id)
            const body = { ...settings.get(id), parts: [{ type: "text", text: agent }] }
            await client.session.promptAsync({ path: { id }, body })
          },
        }
      }
  to_person: {person: '${text}'}
  to_agent: {agent: '${text}'}
