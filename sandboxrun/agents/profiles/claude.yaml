version: 1
endpoints:
  - keys: [ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN, CLAUDE_CODE_OAUTH_TOKEN]
    url_env: ANTHROPIC_BASE_URL
    upstream: https://api.anthropic.com
env:
  pass: [ANTHROPIC_MODEL, ANTHROPIC_DEFAULT_HAIKU_MODEL, ANTHROPIC_DEFAULT_SONNET_MODEL, ANTHROPIC_DEFAULT_OPUS_MODEL]
  set:
    IS_SANDBOX: '1'   # lets it skip permission prompts as root
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: '1'
home:
  .claude/settings.json:
    permissions: {defaultMode: bypassPermissions}
    skipDangerousModePermissionPrompt: true
  .claude.json:
    hasCompletedOnboarding: true
    customApiKeyResponses: {approved: ['${key_tail}']}
    projects:
      ${repo}: {hasTrustDialogAccepted: true}
discard: [/.claude/settings.local.json]
