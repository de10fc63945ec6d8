version: 1
project_files: [pom.xml]
installs:
  bin/m2.conf: {folders: [boot, conf/logging]}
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
landlock:
  # Maven stops at a global settings.xml that it cannot open, so it gets a folder of settings without one.
  prepend: {MAVEN_OPTS: '-Dmaven.conf=${home}/.m2/conf'}
  files:
    .m2/conf/logging/simplelogger.properties: |
      org.slf4j.simpleLogger.showThreadName=false
      org.slf4j.simpleLogger.showLogName=false
      org.slf4j.simpleLogger.logFile=System.out
      org.slf4j.simpleLogger.cacheOutputStream=true
      org.slf4j.simpleLogger.levelInBrackets=true
      org.slf4j.simpleLogger.warnLevelString=WARNING
