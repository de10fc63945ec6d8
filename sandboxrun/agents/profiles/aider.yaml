version: 1
packages: [aider-chat]
endpoints:
  - keys: [OPENAI_API_KEY]
    url_env: [OPENAI_BASE_URL, OPENAI_API_BASE]
    upstream: https://api.openai.com/v1
    routes: &openai
      - POST /completions
      - POST /chat/completions
      - POST /responses
      - POST /responses/compact
      - POST /responses/input_tokens
      - GET /models
      - GET /models/*
  - keys: [ANTHROPIC_API_KEY]
    url_env: [ANTHROPIC_BASE_URL, ANTHROPIC_API_BASE]
    upstream: https://api.anthropic.com
    routes:
      - POST /v1/messages
      - POST /v1/messages/count_tokens
      - GET /v1/models
      - GET /v1/models/*
  - keys: [GEMINI_API_KEY]
    url_env: [GOOGLE_GEMINI_BASE_URL, GEMINI_API_BASE]
    upstream: https://generativelanguage.googleapis.com
    path: /v1beta
    routes:
      - POST /v1beta/models/*:generateContent
      - POST /v1beta/models/*:streamGenerateContent
      - POST /v1beta/models/*:countTokens
      - GET /v1beta/models
      - GET /v1beta/models/*
  - keys: [OPENROUTER_API_KEY]
    url_env: OPENROUTER_API_BASE
    upstream: https://openrouter.ai/api/v1
    routes: *openai
  - keys: [DEEPSEEK_API_KEY]
    url_env: DEEPSEEK_API_BASE
    upstream: https://api.deepseek.com/beta
    routes: *openai
  - keys: [OLLAMA_API_KEY]
    url_env: OLLAMA_API_BASE
    upstream: http://127.0.0.1:11434
    routes:
      - POST /api/chat
      - POST /api/generate
      - POST /api/show
      - GET /api/tags
env:
  pass: [AIDER_MODEL, AIDER_WEAK_MODEL, AIDER_EDITOR_MODEL, AIDER_EDIT_FORMAT]
  set:
    AIDER_YES_ALWAYS: 'true'
    AIDER_GITIGNORE: 'false'
    AIDER_AUTO_COMMITS: 'false'
    AIDER_DIRTY_COMMITS: 'false'
    AIDER_CHECK_UPDATE: 'false'
    AIDER_ANALYTICS: 'false'
    AIDER_SHOW_RELEASE_NOTES: 'false'
    AIDER_SHOW_MODEL_WARNINGS: 'false'
    AIDER_DETECT_URLS: 'false'   # it would say yes to fetching each one
    AIDER_CHAT_HISTORY_FILE: ${home}/.aider/sessions/chat.md
    AIDER_INPUT_HISTORY_FILE: ${home}/.aider/sessions/input
    LITELLM_LOCAL_MODEL_COST_MAP: 'True'
home:
  # While this is fresh and not empty, it does not fetch the price list from GitHub.
  .aider/caches/model_prices_and_context_window.json: {sandboxrun: {}}
instructions: .aider/CONVENTIONS.md
instructions_env: AIDER_READ
sessions: [.aider/sessions]
discard: [.aider.tags.cache.*, .aider.chat.history.md, .aider.input.history, .aider.llm.history]
unchanged_hint: if it was meant to edit, name the files on its command line, and check --dry-run and --edit-format
resume: [--restore-chat-history]
headless: [-m, --message, --msg, -f, --message-file, --apply, --apply-clipboard-edits, --commit, --lint, --test, --exit,
  --gui, --browser, --list-models, --models, --show-prompts, --show-repo-map, --shell-completions, --just-check-update,
  --install-main-branch, --upgrade, --update]
turns:
  # It runs its test command after each edit, shows the output, and gives it to the model if the command fails.
  # Its notifications command is of no use, since that also runs before an edit, at the first question.
  env: {AIDER_AUTO_TEST: 'true', AIDER_TEST_CMD: 'bash "$HOME/.aider/end-turn"'}
  files:
    .aider/end-turn: |
      bash "$SANDBOXRUN_TURN_HOOK" end </dev/null | {
        status=0
        while IFS= read -r line; do
          [ "${line%% *}" != agent ] || status=1
          printf '%s\n' "${line#* }"
        done
        exit $status
      }
  format: lines
  to_person: {person: '${text}'}
  to_agent: {agent: '${text}'}
