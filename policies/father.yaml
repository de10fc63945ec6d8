# For a bot that creates other bots: it may add agents and register them in the launcher.
version: 1
write:
  allow: [agents/, cmd/launcher/main.go]
  deny: [/agents/_specials/father-bot/]   # it may not edit its own guardrails
hide: [/security/, /.git/]                # beside the built-in secrets
