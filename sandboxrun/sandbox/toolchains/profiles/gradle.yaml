version: 1
project_files: [settings.gradle, settings.gradle.kts, build.gradle, build.gradle.kts]
versions: [.gradle/jdks]
caches:
  .gradle/caches/modules-2:
    without_overlay:
      env: {GRADLE_RO_DEP_CACHE: '${caches}/.gradle/caches'}
  .gradle/wrapper/dists:
    without_overlay: {link: true, copy: ['*.lck', '*.ok']}
secrets: [.gradle/gradle.properties, .gradle/init.gradle, .gradle/init.gradle.kts, .gradle/init.d]
moved_by: {.gradle: GRADLE_USER_HOME}
