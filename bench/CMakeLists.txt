# The peers are not built here, so that no target can come to depend on one. See peer/build.

find_package(CLI11 CONFIG REQUIRED)

add_executable(spool_bench
  cholesky.cpp cholesky_rows.cpp costs.cpp dense_rows.cpp derivatives.cpp graphs.cpp job_rows.cpp
  laplace.cpp main.cpp measure.cpp process.cpp programs.cpp report.cpp rows.cpp sides.cpp
  sweep/cases.cpp sweep/ops.cpp sweep/tasks.cpp workloads.cpp ../examples/spatial_counts/fit.cpp)
target_link_libraries(spool_bench PRIVATE
  spool spool_test_device CLI11::CLI11 fmt::fmt hwy::hwy nlohmann_json::nlohmann_json)
spool_warnings(spool_bench)

if(SPOOL_EXAMPLES)
  add_dependencies(spool_bench spool_minibatch spool_wav2vec2)
endif()

# Nothing in these is timed, and CLI11 and JSON are slow to optimise.
set_source_files_properties(main.cpp report.cpp sweep/cases.cpp PROPERTIES COMPILE_OPTIONS -O0)

target_sources(test_measure PRIVATE measure.cpp)
target_include_directories(test_measure PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

add_subdirectory(network)
