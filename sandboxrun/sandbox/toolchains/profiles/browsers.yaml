version: 1
# Only the browsers: Playwright's MCP server keeps profiles, with their cookies, beside them.
folders:
  - .cache/ms-playwright/chromium*
  - .cache/ms-playwright/firefox*
  - .cache/ms-playwright/webkit*
  - .cache/ms-playwright/ffmpeg*
  - .cache/puppeteer
  - .cache/Cypress
etc: [chromium.d]   # Debian's chromium script stops without it
moved_by:
  .cache/ms-playwright: PLAYWRIGHT_BROWSERS_PATH
  .cache/puppeteer: PUPPETEER_CACHE_DIR
  .cache/Cypress: CYPRESS_CACHE_FOLDER
