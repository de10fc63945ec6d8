version: 1
project_files: [pom.xml]
installs:
  bin/m2.conf: {folders: [boot]}
etc: [maven/m2.conf, maven/logging/simplelogger.properties]
caches:
  .m2/repository:
    without_overlay:
      link: true
      copy: ['*-SNAPSHOT/*', '*/maven-metadata*', '*.repositories', '*.properties', '*.lastUpdated']
  .m2/wrapper/dists:
    without_overlay: {link: true, copy: ['*/bin/*']}
secrets: [.m2/settings.xml, .m2/settings-security.xml]
env:
  # Maven 3.9 and 4 use the JVM's proxy only when they are told to.
  prepend:
    MAVEN_OPTS:
      - -Daether.connector.http.useSystemProperties=true
      - -Daether.transport.apache.useSystemProperties=true
