add_executable(make-model make_model.c ../support/model.c)
target_link_libraries(make-model PRIVATE loader_core)
