#include "host/plan/content.h"

#include "host/json/info.h"

json_t *ldr_content_of(const ldr_outputs *outputs, const ldr_settings *settings) {
    json_t *content = ldr_settings_content(settings);
    json_t *chosen = json_pack("{ss so}", "layout", ldr_layout_name(outputs->layout), "plugin",
                               ldr_json_text(outputs->plugin));
    if (json_object_update_new(content, chosen) == 0)
        return content;
    json_decref(content);
    return NULL;
}
