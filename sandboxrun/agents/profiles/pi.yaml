version: 1
packages: ['@earendil-works/pi-coding-agent']
endpoints:
  - keys: [ANTHROPIC_API_KEY]
    url_env: ANTHROPIC_BASE_URL
    upstream: https://api.anthropic.com
    routes:
      - POST /v1/messages
      - POST /v1/messages/count_tokens
    home:
      .pi/agent/models.json:   # it reads no variable for a base URL
        providers: {anthropic: {baseUrl: '${url}'}}
  - keys: [OPENAI_API_KEY]
    url_env: OPENAI_BASE_URL
    upstream: https://api.openai.com/v1
    routes:
      - POST /chat/completions
      - POST /responses
      - GET /models
      - GET /models/*
    home:
      .pi/agent/models.json:
        providers: {openai: {baseUrl: '${url}'}}
env:
  set: {npm_config_update_notifier: 'false', PI_OFFLINE: '1'}
home:
  .pi/agent/settings.json: {defaultProjectTrust: always, enableInstallTelemetry: false}
folder: .pi/agent
carry:
  - file: .pi/agent/settings.json
    keys: [defaultProvider, defaultModel, defaultThinkingLevel, enabledModels, defaultTools]
  - {file: .pi/agent/keybindings.json, whole: true}
  - {file: .pi/agent/mcp.json, servers: [mcpServers]}
server_keys: [type, command, args, env, cwd, url, headers, enabled, timeout, exposure, toolExposure]
instructions: .pi/agent/AGENTS.md
share: [.pi/agent/skills, .pi/agent/prompts, .agents/skills]
sessions: [.pi/agent/sessions]
unchanged_hint: if it was meant to edit, check --tools and defaultTools in .pi/settings.json
resume: [--continue]
headless: [-p, --print, --mode, --export, --list-models, auth, config, install, list, mcp, remove, uninstall, update]
turns:
  signals_start: true
  files:
    .pi/agent/extensions/sandboxrun.js: |
      export default (pi) => {
        const signal = async (word) => (await pi.exec("bash", [process.env.SANDBOXRUN_TURN_HOOK, word])).stdout
        pi.on("before_agent_start", async () => void (await signal("start")))
        pi.on("agent_before_settle", async ({ entries }, { ui }) => {
          const { person, agent } = JSON.parse((await signal("end")) || "{}")
          if (person) ui.notify(person, "info")
          if (!agent) return
          const message = { type: "custom_message", customType: "sandboxrun", content: agent, display: false }
          return { entries: [...entries, message], continue: true }
        })
      }
  to_person: {person: '${text}'}
  to_agent: {agent: '${text}'}
