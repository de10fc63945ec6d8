# For a bot that creates other bots: it may add agents, and register them in the launcher.
version: 1
users:
  from_env: FATHER_BOT_ALLOWED_USERS      # comma-separated ids; empty or unset admits nobody
write:
  allow: [agents/, cmd/launcher/main.go]
  deny: [/agents/_specials/father-bot/]   # it may not edit its own guardrails
  union: [cmd/launcher/main.go]           # requests that run at once each add their import
  discard: [/launcher, /cmd/launcher/launcher]   # what `go build` leaves behind
hide: [/security/, /.git/]                # beside the built-in secrets
quotas:
  - name: agents created
    creates: agents/**/config.y*ml        # counts promoted new files; without `creates`, counts runs
    field: type                           # goes to the audit trail with each: agent or robot
    max: 3
    max_from_env: FATHER_BOT_MAX_CREATES_PER_HOUR
    per: 1h
checks:
  - name: safe agent config
    files: [agents/**/config.y*ml, agents/**/config.json, agents/**/config.toml]   # in any letter case
    forbid:                               # the value equals this, or is a list that holds it; `//` and `/.` are `/`
      security: false
      security.sanitize: false
      security.sanitize.enabled: false
      tools.ssh.allowed_commands: ["*", /]              # `**` is `*`, and `/**` is `/`
      tools.file_ops.allowed_paths: ["*", /, "~", ..]   # `~` and `..` cover every path that starts there
  - name: prompt has a security section
    files: agents/**/config.y*ml
    beside: prompts/system.md             # judge this neighbour, also when only it changed; it must exist
    require_text: '(?im)^#+ .*(security|seguridad)'
  - name: launcher gains only blank imports
    files: cmd/launcher/main.go
    added_lines: '^\s*(_ "[\w./-]+")?\s*$'
    removed_lines: '^\s*$'
  - name: compiles
    if_exists: go.mod
    run:                                  # ./... skips a folder whose name starts with _, unless it is run in there
      - sh
      - -ec
      - go build ./...; if [ -d agents/_specials ]; then cd agents/_specials; go build ./...; fi
