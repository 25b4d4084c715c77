# The library, its public headers and what find_package(spool) and pkg-config read.

include(CMakePackageConfigHelpers)

# A header is public if an entry point includes it, however indirectly.
set(unread spool.h testing/catch2.h testing/gtest.h)
set(public_headers)
while(unread)
  list(POP_FRONT unread header)
  if(header IN_LIST public_headers)
    continue()
  endif()
  list(APPEND public_headers ${header})
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/spool/${folder})
  file(STRINGS ${header} includes REGEX "^#include <spool/")
  list(TRANSFORM includes REPLACE "^#include <spool/([^>]+)>.*" "\\1")
  list(APPEND unread ${includes})
endwhile()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${public_headers})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/spool)
install(TARGETS spool EXPORT spool)
install(EXPORT spool NAMESPACE spool:: FILE spoolConfig.cmake DESTINATION ${package_dir})
# The soname holds the minor version too.
write_basic_package_version_file(spoolConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/spoolConfigVersion.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})

# Installs cmake/NAME.pc.in. Its paths are relative, so that the installation may be moved.
function(spool_install_pkg_config name)
  file(RELATIVE_PATH includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(${PROJECT_SOURCE_DIR}/cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
spool_install_pkg_config(spool)

# All that must be built before it is installed.
add_custom_target(spool_libraries)
add_dependencies(spool_libraries spool spool_modules)
