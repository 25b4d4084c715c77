# The C++ in the manual: the README and the tutorial are run, and the other pages compiled.

function(spool_extract name whole)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/extract.awk)
  add_custom_command(OUTPUT ${name}.cpp
    COMMAND awk -v whole=${whole} -f ${script} ${ARGN} > ${name}.cpp
    DEPENDS ${script} ${ARGN})
endfunction()

# clang-tidy would hold fragments to the rules of whole programs.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)

spool_extract(readme 1 ${PROJECT_SOURCE_DIR}/README.md)
spool_extract(tutorial 1 ${PROJECT_SOURCE_DIR}/docs/tutorial.md)
foreach(name readme tutorial)
  add_executable(docs_${name} ${name}.cpp)
  target_link_libraries(docs_${name} PRIVATE spool spool_test_options)
  spool_warnings(docs_${name})
  add_test(NAME docs_${name} COMMAND docs_${name})
  set_tests_properties(docs_${name} PROPERTIES LABELS cpu)
endforeach()
set_tests_properties(docs_readme PROPERTIES PASS_REGULAR_EXPRESSION "gradcheck passed")
set_tests_properties(docs_tutorial PROPERTIES
  PASS_REGULAR_EXPRESSION "gradcheck passed.*accuracy (0\\.9[5-9]|1)")

file(GLOB_RECURSE pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
list(FILTER pages EXCLUDE REGEX "/tutorial.md$")
spool_extract(fragments 0 ${pages})
add_library(docs_fragments OBJECT fragments.cpp)
target_link_libraries(docs_fragments PRIVATE spool spool_test_options Catch2::Catch2)
