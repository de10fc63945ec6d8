"""The presets of `network.allow`. They permit installs, audits and fetches, and nothing that writes."""

_MAVEN = ("repo.maven.apache.org", "repo1.maven.org")
_NPM_AUDITS = ("/-/npm/v1/security/**",)

PRESETS = {
    "@pypi": ("pypi.org", "files.pythonhosted.org"),
    "@npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "@go": ("proxy.golang.org", "sum.golang.org"),
    "@crates": ("crates.io", "index.crates.io", "static.crates.io"),
    "@maven": _MAVEN,
    "@gradle": (
        "plugins.gradle.org",
        "plugins-artifacts.gradle.org",
        "services.gradle.org",
        "downloads.gradle.org",
        *_MAVEN,
    ),
    "@github": ("github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"),
}
READING_METHODS = ("GET", "HEAD")
READING_POSTS = {  # the paths of each host at which a POST only asks for something
    "registry.npmjs.org": _NPM_AUDITS,
    "registry.yarnpkg.com": _NPM_AUDITS,
    "github.com": ("/*/*/git-upload-pack", "/*/*/info/lfs/objects/batch"),
}
