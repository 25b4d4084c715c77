# spool::distributed: a library of its own, so that only the programs that use it link MPI.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(NOT MPI_FOUND)
  message(STATUS "spool: MPI was not found, so this build has no spool::distributed")
  return()
endif()
set_target_properties(MPI::MPI_CXX PROPERTIES IMPORTED_GLOBAL ON)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(spool_distributed SHARED ${sources})
add_library(spool::distributed ALIAS spool_distributed)
set_target_properties(spool_distributed PROPERTIES
  EXPORT_NAME distributed
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  VISIBILITY_INLINES_HIDDEN ON)
spool_runpath(spool_distributed)
target_link_libraries(spool_distributed
  PUBLIC spool
  PRIVATE fmt::fmt MPI::MPI_CXX Threads::Threads ${CMAKE_DL_LIBS})
spool_warnings(spool_distributed)
target_precompile_headers(spool_distributed PRIVATE ${SPOOL_STANDARD_HEADERS} <fmt/format.h>)

add_dependencies(spool_libraries spool_distributed)
install(TARGETS spool_distributed EXPORT spool)
spool_install_pkg_config(spool-distributed)
install(FILES distributed.h data_parallel.h world.h
  DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/spool/train/distributed)
