add_executable(make-model make_model.c ../support/model.c)
target_link_libraries(make-model PRIVATE loader_core)

if(LOADER_SANITIZE MATCHES thread)
  target_sources(loader_cli PRIVATE visible_close.c)
  target_sources(test_support INTERFACE visible_close.c)
endif()
