function(spool_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wnon-virtual-dtor;$<$<BOOL:${SPOOL_WERROR}>:-Werror>>")
  # A loop's pragma is only a hint, and the emulator's C functions are called only from C++.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-pass-failed;-Wno-return-type-c-linkage>")
endfunction()
