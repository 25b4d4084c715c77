find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
find_package(Threads REQUIRED)

add_library(cuda_emulator STATIC
  src/arena.cpp
  src/capture.cpp
  src/convolution.cpp
  src/cublas.cpp
  src/cudnn_convolution.cpp
  src/cudnn_ctc.cpp
  src/cudnn_descriptors.cpp
  src/cusolver.cpp
  src/cusparse.cpp
  src/fiber.cpp
  src/grid.cpp
  src/machine.cpp
  src/runtime_devices.cpp
  src/runtime_errors.cpp
  src/runtime_graphs.cpp
  src/runtime_launch.cpp
  src/runtime_memory.cpp
  src/runtime_streams.cpp
  src/shared_memory.cpp
  src/streams.cpp
  src/tensor_cores.cpp
  src/work_clock.cpp)
set_target_properties(cuda_emulator PROPERTIES
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden)
target_compile_features(cuda_emulator PUBLIC cxx_std_20)
target_include_directories(cuda_emulator PRIVATE include)
target_include_directories(cuda_emulator SYSTEM INTERFACE include)
target_link_libraries(cuda_emulator PRIVATE Boost::context Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(cuda_emulator
  PRIVATE -O2 -ftree-vectorize -fno-strict-aliasing
  # Kernels read arrays through vector types, pass those by value and say `#pragma unroll`.
  INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi)
# A GPU faults on a misaligned access, which the host allows. The check of bounds stands in for
# red zones around `__shared__` arrays.
set(kernel_checks -fsanitize=alignment,bounds -fno-sanitize-recover=all)
# Clang links the checks' library only into programs, so there they trap with no message.
list(APPEND kernel_checks $<$<CXX_COMPILER_ID:Clang>:-fsanitize-trap=alignment,bounds>)
target_compile_options(cuda_emulator INTERFACE ${kernel_checks})
target_link_options(cuda_emulator INTERFACE ${kernel_checks})
# Each basic block of a kernel ticks the clock in src/work_clock.cpp.
target_compile_options(cuda_emulator INTERFACE -fsanitize-coverage=trace-pc)
spool_warnings(cuda_emulator)
target_precompile_headers(cuda_emulator PRIVATE ${SPOOL_STANDARD_HEADERS} <complex> <mutex>
  <random>)

# The CUDA back end built for the host, as a module that tests load in place of the real one.
add_library(spool_cuda_emulated MODULE ${SPOOL_CUDA_SOURCES})
set_source_files_properties(${SPOOL_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
set_target_properties(spool_cuda_emulated PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)
target_compile_definitions(spool_cuda_emulated PRIVATE SPOOL_EMULATED)
target_compile_options(spool_cuda_emulated PRIVATE -O1)
target_link_libraries(spool_cuda_emulated PRIVATE spool spool_build_id cuda_emulator)
target_link_options(spool_cuda_emulated PRIVATE LINKER:--no-undefined)
spool_warnings(spool_cuda_emulated)
target_precompile_headers(spool_cuda_emulated PRIVATE ${SPOOL_STANDARD_HEADERS} <cuda_runtime.h>)

add_executable(spool_emulator_tests
  selftest/balance_test.cpp
  selftest/graphs_test.cpp
  selftest/kernels_test.cpp
  selftest/libraries_test.cpp
  selftest/runtime_test.cpp)
target_link_libraries(spool_emulator_tests PRIVATE
  cuda_emulator spool spool_test_main Threads::Threads)
spool_warnings(spool_emulator_tests)

add_test(NAME emulator COMMAND spool_emulator_tests)
add_test(NAME emulator_with_mprotect COMMAND spool_emulator_tests)
set_tests_properties(emulator_with_mprotect PROPERTIES
  ENVIRONMENT SPOOL_EMULATOR_PROTECTION=mprotect)

# What only the emulator can show about the back end. Each NAME_costs_test.cpp holds a family to its
# launches, waits and skew.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *costs_test.cpp)
foreach(source ${sources} old_card_test.cpp)
  string(REPLACE _test.cpp "" name ${source})
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE spool_test_support)
  target_precompile_headers(test_${name} REUSE_FROM spool_test_header)
  add_dependencies(test_${name} spool_cuda_emulated)
  spool_warnings(test_${name})
  spool_add_test(${name} emulated ONE_ORDER test_${name})
endforeach()
set_property(TEST old_card.emulated APPEND PROPERTY ENVIRONMENT SPOOL_EMULATOR_SECOND_CAPABILITY=75)

# Before cuSPARSE 12.7, SparseAlgorithm::cusparse keeps SpMM to spool's own kernels.
foreach(name sparse_costs sparse_products_simd)
  spool_add_test(${name}_old_cusparse emulated ONE_ORDER test_${name} [cusparse])
  set_property(TEST ${name}_old_cusparse.emulated APPEND PROPERTY ENVIRONMENT
    SPOOL_EMULATOR_CUSPARSE_VERSION=12603)
endforeach()

add_library(spool_cuda_foreign MODULE foreign_module.cpp)
target_link_libraries(spool_cuda_foreign PRIVATE spool)
add_executable(test_loading loading_test.cpp)
target_compile_definitions(test_loading PRIVATE
  EMULATED_MODULE="$<TARGET_FILE:spool_cuda_emulated>"
  FOREIGN_MODULE="$<TARGET_FILE:spool_cuda_foreign>"
  NOT_A_MODULE="$<TARGET_FILE:spool_test_main>")
target_link_libraries(test_loading PRIVATE spool_test_support)
add_dependencies(test_loading spool_cuda_emulated spool_cuda_foreign)
spool_warnings(test_loading)
add_test(NAME loading COMMAND test_loading)

set_tests_properties(emulator emulator_with_mprotect loading PROPERTIES LABELS emulated)
set_tests_properties(loading PROPERTIES ENVIRONMENT SPOOL_TEST_DEVICE=cpu)
