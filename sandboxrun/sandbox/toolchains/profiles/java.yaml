version: 1
installs:
  lib/modules: {folders: [conf, jmods, release]}
  jre/lib: {folders: [jre, release]}
install_variables: [JAVA_HOME]
env:
  # The JVM ignores HTTP_PROXY, SSL_CERT_FILE, HOME and TMPDIR. It says on stderr that it has picked up these options.
  prepend:
    JAVA_TOOL_OPTIONS:
      - -Dhttp.proxyHost=${proxy_host} -Dhttp.proxyPort=${proxy_port}
      - -Dhttps.proxyHost=${proxy_host} -Dhttps.proxyPort=${proxy_port}
      - -Djavax.net.ssl.trustStore="${java_trust_store}"
      - -Duser.home="${home}" -Djava.io.tmpdir="${tmp}"
