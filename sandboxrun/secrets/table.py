"""The one table of the files in which tools keep credentials. To cover another tool, add a pattern with its source.

A pattern is matched against the end of a path, in lower case, and `*` is any text within one name. It must spell out
the file's last extension. Source code is never hidden.
"""

from typing import Literal

type FileKind = Literal["secret", "store", "key", "settings"]

PATTERNS: dict[FileKind, tuple[str, ...]] = {
    # These hold little but credentials, so they are hidden unless git has them.
    "store": (
        "*.tfstate", "*.tfvars", "*.tfvars.json", ".terraformrc", "terraform.rc", "credentials.tfrc.json",  # Terraform
        "*.pkrvars.hcl",  # Packer
        ".vault_pass", ".vault_pass.txt", ".vault-pass", ".vault_password", "vault_pass.txt",  # Ansible
        "kubeconfig", "*.kubeconfig", "kubeconfig.yaml", "kubeconfig.yml", ".kube/config", "talosconfig",  # Kubernetes
        ".docker/config.json", ".dockercfg", ".dockerconfigjson",  # Docker
        "*.p12", "*.pfx", "*.jks", "*.keystore", "*.bks", "*.kdb", "*.kdbx", "*.keytab", "*.ovpn",  # key stores
        "key.properties", "keystore.properties", "signing.properties",  # Android and Flutter
        "secret.yaml", "secret.yml", "secret.json", "*secrets.yaml", "*secrets.yml", "*secrets.json",  # many tools
        "secrets.*.yaml", "secrets.*.yml", "secrets.*.json", "*secrets.toml", "secrets.ini", "secrets.properties",
        "secrets.txt", ".secrets", "secrets.xcconfig", "secrets/*.txt", "secrets/*.json", "secrets/*.yaml",
        "credentials.yaml", "credentials.yml", "*credentials.json", "credentials.toml", "credentials.csv",
        "*service*account*.json", "*firebase-adminsdk*.json", "client_secret*.json", ".boto",  # Google Cloud
        ".runtimeconfig.json", ".clasprc.json", "token.pickle",
        "*accesskeys.csv", ".s3cfg", "rclone.conf",  # AWS and other storage
        "local.settings.json", "*.publishsettings", "*.pubxml.user", "connectionstrings.config",  # Azure and .NET
        "homestead.yaml", "homestead.json",  # Laravel
        "http-client.private.env.json", ".idea/datasources.local.xml", ".vscode/sftp.json", "sftp-config.json",
        ".httr-oauth", ".renviron", ".htpasswd", ".my.cnf", ".sentryclirc", ".gem/credentials", "age.key",
    ),
    # These are often harmless, so they are hidden only if they hold a credential.
    "key": (
        "*.pem", "*.key", "*_key", "*_rsa", "*_ed25519", "*.ppk", "*.p8", "*.asc",
        "*key.json", "sa.json", "token.json", "auth.json",
    ),
    # A tool needs the rest of these, so each credential in them is replaced by a placeholder.
    "settings": (
        ".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "pip.conf", "uv.toml", ".condarc", ".bundle/config",
        "nuget.config", "gradle.properties", "local.properties", "sentry.properties", ".cargo/config.toml",
        ".mcp.json", "mcp.json", ".claude/settings.json", ".claude/settings.local.json", ".gemini/settings.json",
        ".codex/config.toml", "opencode.json", "opencode.jsonc", ".aider.conf.yml",  # agents
        "config/*.yml",  # Rails
        "appsettings.*.json", "application-*.properties", "application-*.yml", "application-*.yaml",  # .NET, Spring
        "*compose.override.yml", "*compose.override.yaml", "mise.local.toml", ".mise.local.toml",
        # These are source code, and get placeholders only while git does not track them.
        "local_settings.py", "settings_local.py", "settings/local.py", "instance/config.py", "instance/settings.py",
        "initializers/secret_token.rb", "initializers/production.rb", "*.secret.exs", "*override.tf",
        "wp-config.php", "settings.local.php",
    ),
    # These are hidden even if git has them, unless they are unchanged and hold no credential. So are env files.
    "secret": ("config/master.key", "credentials/*.key"),  # Rails
}  # fmt: skip
