# To add a family: write adapters/FAMILY.cpp, name it in adapters/adapter.h and adapter.cpp, and add
# its ops to expected_ops.txt.

find_package(CLI11 CONFIG REQUIRED)

file(GLOB adapters CONFIGURE_DEPENDS adapters/*.cpp)
add_executable(spool_conformance main.cpp case.cpp compare.cpp run.cpp ${adapters})
target_link_libraries(spool_conformance PRIVATE
  spool_test_device spool_test_options CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
spool_warnings(spool_conformance)
target_precompile_headers(spool_conformance PRIVATE ${SPOOL_STANDARD_HEADERS} <nlohmann/json.hpp>)

file(STRINGS expected_ops.txt ops)
list(JOIN ops , ops)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS expected_ops.txt)
foreach(device ${SPOOL_TEST_DEVICES})
  spool_add_test(conformance ${device} ALL_ORDERS
    spool_conformance ${CMAKE_CURRENT_SOURCE_DIR}/cases --device ${device} --ops ${ops})
endforeach()
