# The module that holds the calls into libzip. io/zip/zip.h says why it is apart.

# Debian's CMake package for libzip demands its command-line tools.
spool_import(zip zip.h zip)

add_library(spool_zip MODULE libzip.cpp)
spool_runpath(spool_zip)
target_include_directories(spool_zip PRIVATE ${SPOOL_INCLUDE_DIR})
target_link_libraries(spool_zip PRIVATE spool::zip)
spool_warnings(spool_zip)

add_dependencies(spool spool_zip)
install(TARGETS spool_zip LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
