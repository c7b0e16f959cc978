#include "host/plan/content.h"

#include "host/json/info.h"

json_t *ldr_content_of(const ldr_outputs *outputs, const ldr_settings *settings) {
    json_t *content = ldr_settings_content(settings);
    json_t *layout = outputs->layout == LDR_LAYOUT_CUSTOM
                         ? json_incref(json_object_get(outputs->rules, "layout"))
                         : json_string(ldr_layout_name(outputs->layout));
    json_t *chosen =
        json_pack("{so so}", "layout", layout, "plugin", ldr_json_text(outputs->plugin));
    if (json_object_update_new(content, chosen) == 0)
        return content;
    json_decref(content);
    return NULL;
}
