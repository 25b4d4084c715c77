add_library(spool_planted_faults STATIC planted_faults.cpp)
target_link_libraries(spool_planted_faults PUBLIC spool spool_test_options)
spool_warnings(spool_planted_faults)
target_link_libraries(test_gradcheck PRIVATE spool_planted_faults)

# It prints the tables in docs/autograd.md.
add_executable(spool_gradcheck_table table.cpp)
target_link_libraries(spool_gradcheck_table PRIVATE spool_planted_faults fmt::fmt)
spool_warnings(spool_gradcheck_table)

find_package(GTest CONFIG REQUIRED)
add_executable(test_googletest googletest.cpp)
target_link_libraries(test_googletest PRIVATE spool spool_test_options GTest::gmock_main)
spool_warnings(test_googletest)
spool_add_test(googletest cpu ONE_ORDER test_googletest)
