version: 1
installs:
  Cellar: {folders: [Cellar, opt, Homebrew, etc]}
