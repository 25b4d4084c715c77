# The shared library, which holds everything but the CUDA back end.

set(SPOOL_FOLDERS core autograd ops transforms io train debug)

# One link for each folder lets the tree include its headers as installed programs do.
set(SPOOL_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${SPOOL_INCLUDE_DIR}/spool)
foreach(entry ${SPOOL_FOLDERS} cuda testing spool.h)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${SPOOL_INCLUDE_DIR}/spool/${entry} SYMBOLIC)
endforeach()

list(TRANSFORM SPOOL_FOLDERS APPEND /*.cpp OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX "/(io/zip/module|train/distributed)/")

# Gives an installed library one RUNPATH for the build tree and the prefix. CMake would otherwise pad
# the first with a colon, and the loader reads that empty entry as the working directory.
function(spool_runpath target)
  set_target_properties(${target} PROPERTIES
    INSTALL_RPATH $ORIGIN
    INSTALL_RPATH_USE_LINK_PATH ON
    BUILD_WITH_INSTALL_RPATH ON)
endfunction()

add_library(spool SHARED ${sources})
add_library(spool::spool ALIAS spool)
set_target_properties(spool PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  VISIBILITY_INLINES_HIDDEN ON)
spool_runpath(spool)
target_compile_features(spool PUBLIC cxx_std_20)
target_include_directories(spool PUBLIC
  $<BUILD_INTERFACE:${SPOOL_INCLUDE_DIR}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Neither maths flag changes a result; they let loops with sqrt or a select be vectorised.
target_compile_options(spool PRIVATE -fno-math-errno -fno-trapping-math)
# Without optimisation, fmt's header leaves GCC's __OPTIMIZE__ defined, and the intrinsics that take
# constants then fail to compile.
if(NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O[^0]")
  target_compile_options(spool PRIVATE $<$<OR:$<CONFIG:>,$<CONFIG:Debug>>:-Og>)
endif()
# A small op is dozens of calls within the library, which should not go through the PLT.
target_compile_options(spool PRIVATE -fno-semantic-interposition)
target_link_options(spool PRIVATE LINKER:-Bsymbolic-functions)
target_link_libraries(spool PRIVATE
  $<BUILD_INTERFACE:spool_build_id> fmt::fmt hwy::hwy nlohmann_json::nlohmann_json spool::onednn spool::openblas_headers
  spool::amd spool::camd dlpack::dlpack
  Threads::Threads ${CMAKE_DL_LIBS} OpenMP::OpenMP_CXX)
spool_warnings(spool)
target_precompile_headers(spool PRIVATE ${SPOOL_STANDARD_HEADERS} <mutex> <ostream> <fmt/format.h>
  <spool/autograd/op.h> <spool/core/check.h>)
# Its dependencies and the threads that it starts keep pointers to its code, so dlclose must leave it.
target_link_options(spool PRIVATE LINKER:-z,nodelete)

# core/cpu/openblas.cpp opens OpenBLAS by its soname, whose version has always been 0.
cmake_path(GET SPOOL_openblas_LIBRARY PARENT_PATH openblas_folder)
cmake_path(GET SPOOL_openblas_LIBRARY STEM openblas_name)
if(NOT EXISTS ${openblas_folder}/${openblas_name}.so.0)
  message(FATAL_ERROR "spool needs OpenBLAS as a shared library, but there is no "
                      "${openblas_folder}/${openblas_name}.so.0. Set SPOOL_openblas_LIBRARY.")
endif()
set_property(SOURCE core/cpu/openblas.cpp PROPERTY COMPILE_DEFINITIONS
  SPOOL_OPENBLAS_FOLDER="${openblas_folder}" SPOOL_OPENBLAS_NAME="${openblas_name}.so.0")
if(NOT openblas_folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
  set_property(TARGET spool APPEND PROPERTY INSTALL_RPATH ${openblas_folder})
endif()

# The library and its CUDA module must agree on every header that they share.
file(GLOB_RECURSE shared_headers CONFIGURE_DEPENDS core/*.h ops/*.h)
add_custom_command(
  OUTPUT ${SPOOL_INCLUDE_DIR}/spool/build_id.h
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${shared_headers}"
    -DOUTPUT=${SPOOL_INCLUDE_DIR}/spool/build_id.h -P ${CMAKE_CURRENT_LIST_DIR}/build_id.cmake
  DEPENDS ${shared_headers} ${CMAKE_CURRENT_LIST_DIR}/build_id.cmake
  VERBATIM)
add_library(spool_build_id INTERFACE ${SPOOL_INCLUDE_DIR}/spool/build_id.h)

# The modules that the library loads at run time: the CUDA back end, where it can be built.
add_custom_target(spool_modules)

# Nothing links a module, so a project that holds spool and builds only its own program would
# silently get the CPU alone. The CUDA module is exempt, since it links spool itself.
if(NOT PROJECT_IS_TOP_LEVEL)
  add_library(spool_needs_modules INTERFACE)
  add_dependencies(spool_needs_modules spool_modules)
  target_link_libraries(spool INTERFACE
    "$<BUILD_INTERFACE:$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,spool_cuda>>:spool_needs_modules>>")
endif()
