version: 1
project_files: [Gemfile, Rakefile]
# The gems of `gem install --user-install`. Bundler's clones are kept with their remote's URL, which can hold a token.
caches:
  .gem/ruby: &gems
    secrets: ['*/cache/bundler/git', '*/bundler/gems/*/.git']
    without_overlay: {link: true}
  .local/share/gem/ruby: *gems
secrets: [.gem/credentials, .local/share/gem/credentials, .bundle/config]
