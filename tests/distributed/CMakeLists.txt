add_library(spool_nccl_stand_in SHARED nccl_stand_in.cpp)
# The name by which spool opens NCCL, in a folder where only the test looks.
set_target_properties(spool_nccl_stand_in PROPERTIES
  OUTPUT_NAME nccl
  SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)
target_link_libraries(spool_nccl_stand_in PRIVATE spool MPI::MPI_CXX)
spool_warnings(spool_nccl_stand_in)

add_executable(test_distributed distributed_test.cpp)
target_compile_definitions(test_distributed PRIVATE
  NCCL_STAND_IN="$<TARGET_FILE:spool_nccl_stand_in>")
target_link_libraries(test_distributed PRIVATE
  spool_test_support spool::distributed MPI::MPI_CXX ${CMAKE_DL_LIBS})
add_dependencies(test_distributed spool_nccl_stand_in)
spool_warnings(test_distributed)

# It links no MPI, so that the bundle can carry it.
add_executable(test_nccl nccl_test.cpp
  ../../train/distributed/nccl_transport.cpp ../../train/distributed/watchdog.cpp)
target_compile_definitions(test_nccl PRIVATE NCCL_STAND_IN="$<TARGET_FILE:spool_nccl_stand_in>")
target_link_libraries(test_nccl PRIVATE spool_test_support ${CMAKE_DL_LIBS})
add_dependencies(test_nccl spool_nccl_stand_in)
spool_warnings(test_nccl)

add_executable(network_job network_job.cpp)
target_link_libraries(network_job PRIVATE spool::distributed spool_test_options)
spool_warnings(network_job)

# Catch2 3 would shuffle the cases, and each rank in its own way.
set(program $<TARGET_FILE:test_distributed> --order decl)
set(launch ${CMAKE_CURRENT_SOURCE_DIR}/launch)
spool_add_test(distributed cpu ONE_ORDER ${launch} 2 ${program})
spool_add_test(distributed_three_ranks cpu ONE_ORDER ${launch} 3 ${program})
set(failures ${CMAKE_CURRENT_SOURCE_DIR}/failures.sh $<TARGET_FILE:test_distributed>)
spool_add_test(distributed_failures cpu ONE_ORDER ${failures})

spool_add_test(distributed_tcp cpu ONE_ORDER ${CMAKE_CURRENT_SOURCE_DIR}/launch_apart ${program})
spool_add_test(distributed_tcp_training cpu ONE_ORDER
  ${CMAKE_CURRENT_SOURCE_DIR}/network.sh $<TARGET_FILE:network_job>)
# The ranks share their cores with other tests.
set_tests_properties(distributed_tcp.cpu distributed_tcp_training.cpu PROPERTIES
  SKIP_RETURN_CODE 77 ENVIRONMENT "SPOOL_TEST_DEVICE=cpu;OMPI_MCA_mpi_yield_when_idle=1")

if(SPOOL_EMULATOR)
  spool_add_test(distributed emulated ALL_ORDERS ${launch} 2 ${program})
  spool_add_test(distributed_failures emulated ONE_ORDER ${failures})
  spool_add_test(nccl emulated ONE_ORDER test_nccl)
  spool_add_test(nccl_faults emulated ONE_ORDER test_nccl [stand_in])
endif()

if(SPOOL_HAS_CUDA)
  # NCCL needs a GPU for each rank, so with one GPU this has one rank.
  spool_add_test(distributed cuda ONE_ORDER ${launch} gpus ${program} "~[host]")
  spool_add_test(nccl cuda ONE_ORDER test_nccl)

  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NCCL_INCLUDE_DIR)
    add_library(spool_nccl_interface OBJECT nccl_interface.cpp)
    target_include_directories(spool_nccl_interface SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_libraries(spool_nccl_interface PRIVATE spool CUDA::toolkit)
  endif()
endif()
