# Each NAME_test.cpp is a program, test_NAME, run once on each device that this build has.

find_package(Catch2 REQUIRED)

set(SPOOL_TEST_DEVICES cpu)
if(SPOOL_EMULATOR)
  list(APPEND SPOOL_TEST_DEVICES emulated)
endif()
if(SPOOL_HAS_CUDA)
  list(APPEND SPOOL_TEST_DEVICES cuda)
endif()

# The tests of kernels and streams. The others only put the same kernels together.
set(SPOOL_KERNEL_TESTS "^(ops|core|cuda)/|/(data|optim|programs|half_precision)_test")

# spool_add_test(NAME DEVICE ORDERS COMMAND...) adds the test NAME.DEVICE. A race shows only in some
# orders, so if ORDERS is ALL_ORDERS and not ONE_ORDER, two more runs on the emulator cover the other
# thread orders and the other drain order. One has no cache, since overruns and reads of new memory
# hide in recycled blocks.
function(spool_add_test name device orders)
  set(runs ${device})
  if(device STREQUAL emulated AND orders STREQUAL ALL_ORDERS)
    list(APPEND runs emulated.reversed emulated.shuffled)
    set(emulated.reversed SPOOL_EMULATOR_THREADS=reversed SPOOL_EMULATOR_DRAIN=others-first)
    set(emulated.shuffled SPOOL_EMULATOR_THREADS=shuffled SPOOL_TEST_UNCACHED=1)
  endif()
  foreach(run ${runs})
    add_test(NAME ${name}.${run} COMMAND ${ARGN})
    set_property(TEST ${name}.${run} PROPERTY ENVIRONMENT SPOOL_TEST_DEVICE=${device} ${${run}})
    set_property(TEST ${name}.${run} PROPERTY LABELS ${device})
  endforeach()
endfunction()

# Tests spend their time in the library, and Catch2's macros are slow to optimise.
add_library(spool_test_options INTERFACE)
target_compile_options(spool_test_options INTERFACE -O0)
target_include_directories(spool_test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

add_library(spool_test_main SHARED support/main.cpp)
target_link_libraries(spool_test_main PUBLIC Catch2::Catch2 spool_test_options)

add_library(spool_test_device SHARED support/costs.cpp support/device.cpp)
target_include_directories(spool_test_device PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(spool_test_device PUBLIC spool PRIVATE ${CMAKE_DL_LIBS})
spool_warnings(spool_test_device)

add_library(spool_test_support SHARED support/testing.cpp support/check_op.cpp)
target_link_libraries(spool_test_support PUBLIC
  spool_test_device spool_test_main fmt::fmt Threads::Threads)
spool_warnings(spool_test_support)

# Test programs share one precompiled header. It needs a target with their flags, and that a source.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(spool_test_header OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(spool_test_header PRIVATE spool_test_support)
target_precompile_headers(spool_test_header PRIVATE ${SPOOL_STANDARD_HEADERS} <complex> <filesystem>
  <fstream> <random> <sstream> <thread> <fmt/format.h> <spool/spool.h> support/testing.h)

if(SPOOL_EMULATOR)
  add_subdirectory(emulator)
endif()
add_subdirectory(conformance)
if(TARGET spool::distributed)
  add_subdirectory(distributed)
endif()

# Only exchange/compare.py runs this, and that needs PyTorch.
add_executable(spool_exchange EXCLUDE_FROM_ALL exchange/main.cpp)
target_link_libraries(spool_exchange PRIVATE spool_test_device spool_test_options)
spool_warnings(spool_exchange)

# `./dev test-installs` adds the two ways that take minutes.
if(NOT CMAKE_CROSSCOMPILING)
  foreach(way moved_prefix pkg_config)
    add_test(NAME install_${way}
      COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/run ${PROJECT_BINARY_DIR} ${way})
    set_tests_properties(install_${way} PROPERTIES LABELS cpu
      ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CXXFLAGS=${CMAKE_CXX_FLAGS}")
  endforeach()
  add_test(NAME configure COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/configure/run)
  set_tests_properties(configure PROPERTIES LABELS cpu
    ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE_GENERATOR=${CMAKE_GENERATOR}")
endif()

add_test(NAME compile_refuses_captures
  COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${SPOOL_INCLUDE_DIR}
    ${CMAKE_CURRENT_SOURCE_DIR}/transforms/compile/captures.cpp)
set_tests_properties(compile_refuses_captures PROPERTIES LABELS cpu
  PASS_REGULAR_EXPRESSION "must capture nothing.*pass it as an argument")

add_test(NAME check_layers COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tools/check_layers.sh)
add_test(NAME bundle_run COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tools/bundle_run.sh)
set_tests_properties(check_layers bundle_run PROPERTIES LABELS cpu)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.cpp)
list(FILTER sources EXCLUDE REGEX "^(emulator|distributed)/")
if(SPOOL_TEST_DEVICES STREQUAL cpu)
  list(FILTER sources EXCLUDE REGEX "^cuda/")
endif()
foreach(source ${sources})
  string(REGEX REPLACE "^(.*/)?(.+)_test.cpp$" "\\2" name ${source})
  add_executable(test_${name} ${source})
  target_link_libraries(test_${name} PRIVATE spool_test_support)
  if(name MATCHES "simd|ctc_loss")
    target_link_libraries(test_${name} PRIVATE hwy::hwy)
  elseif(name STREQUAL process)
    target_link_libraries(test_${name} PRIVATE spool::openblas_headers)
  endif()
  spool_warnings(test_${name})
  # The precompiled header suits neither OpenMP's flags nor Highway's changes of target.
  if(name STREQUAL threads)
    target_link_libraries(test_${name} PRIVATE OpenMP::OpenMP_CXX)
  elseif(NOT name STREQUAL simd_math)
    target_precompile_headers(test_${name} REUSE_FROM spool_test_header)
  endif()

  set(devices ${SPOOL_TEST_DEVICES})
  if(source MATCHES "^cuda/")
    list(REMOVE_ITEM devices cpu)
  endif()
  set(orders ONE_ORDER)
  if(source MATCHES ${SPOOL_KERNEL_TESTS})
    set(orders ALL_ORDERS)
  endif()
  # QEMU 7.2 aborts if the child of a threaded process starts a thread.
  set(selection)
  if(CMAKE_CROSSCOMPILING AND name STREQUAL process)
    set(selection "~[fork]")
  endif()
  foreach(device ${devices})
    spool_add_test(${name} ${device} ${orders} test_${name} ${selection})
  endforeach()
endforeach()

add_test(NAME threads.bound COMMAND test_threads [affinity])
set_tests_properties(threads.bound PROPERTIES
  LABELS cpu ENVIRONMENT "SPOOL_TEST_DEVICE=cpu;OMP_PROC_BIND=true")

list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " launcher)
target_compile_definitions(test_conformance_runner PRIVATE SPOOL_LAUNCHER="${launcher}")
add_dependencies(test_conformance_runner spool_conformance)

# Stored checkpoints are compiled in, so that their tests also run from the bundle.
file(GLOB_RECURSE stored_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/train train/*.safetensors)
foreach(stored ${stored_files})
  file(READ train/${stored} bytes HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," bytes ${bytes})
  string(REPLACE .safetensors .inc stored ${stored})
  file(CONFIGURE OUTPUT ${stored} CONTENT "${bytes}\n")
endforeach()
target_include_directories(test_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(test_half_training PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(test_graph_layers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_subdirectory(docs)
add_subdirectory(fuzz)
add_subdirectory(hardening)
add_subdirectory(transforms/gradcheck)

if(SPOOL_HAS_CUDA)
  set_tests_properties(cuda_capacity.cuda PROPERTIES RUN_SERIAL ON)
endif()
