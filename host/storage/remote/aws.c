#include "host/storage/remote/aws.h"

#include "host/base/text.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/listings.h"

#define HOST_LETTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

/* ---- Profiles ---- */

typedef struct profile {
    ldr_arena *arena;
    const char *name, *section; /* the section is the config file's */
    const char *config, *credentials;
    bool out_of_memory;
} profile;

static const char *value_in(profile *from, const char *text, const char *section, const char *key) {
    const char *value = NULL;
    from->out_of_memory |= !section || !ldr_ini_value(from->arena, text, section, key, &value);
    return value;
}

typedef struct place {
    const char *text, *name;
} place;

/* The first of the profile's sections that has the key, or else the last. */
static place section_with(profile *from, const char *key) {
    place found = {from->credentials, from->name};
    if (!value_in(from, found.text, found.name, key))
        found = (place){from->config, from->section};
    if (!value_in(from, found.text, found.name, key) && ldr_equal(from->name, "default"))
        found.name = "default";
    return found;
}

static const char *stated(profile *from, const char *key) {
    place found = section_with(from, key);
    return value_in(from, found.text, found.name, key);
}

static const char *setting(profile *from, const char *variable, const char *key) {
    return variable ? variable : stated(from, key);
}

static ldr_status read_file(ldr_arena *arena, const char *variable, const char *usual,
                            const char **text, ldr_error *error) {
    const char *path = LDR_VARIABLE(variable);
    return ldr_read_setting_file(arena, ldr_path_expand(arena, path ? path : usual), text, error);
}

static ldr_status read_profile(ldr_arena *arena, profile *from, ldr_error *error) {
    const char *name = LDR_VARIABLE("AWS_PROFILE", "AWS_DEFAULT_PROFILE");
    *from = (profile){.arena = arena, .name = name ? name : "default"};
    from->section = ldr_arena_format(arena, "profile %s", from->name);
    LDR_TRY(read_file(arena, "AWS_CONFIG_FILE", "~/.aws/config", &from->config, error));
    LDR_TRY(read_file(arena, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials",
                      &from->credentials, error));
    if (!from->section)
        return ldr_out_of_memory(error);
    if (ldr_equal(from->name, "default") || ldr_ini_has(from->config, from->section) ||
        ldr_ini_has(from->credentials, from->name))
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "the AWS profile %s is in neither the credentials file nor the config file. "
                    "Check AWS_PROFILE",
                    from->name);
}

/* ---- Where requests go ---- */

static ldr_status read_endpoint(profile *from, const char *variable, const char *service_key,
                                const char **endpoint, ldr_error *error) {
    const char *text = LDR_VARIABLE(variable, "AWS_ENDPOINT_URL");
    const char *services = stated(from, "services");
    if (!text && services)
        text = value_in(from, from->config, ldr_arena_format(from->arena, "services %s", services),
                        service_key);
    text = setting(from, text, "endpoint_url");
    ldr_url url;
    if (!text || ldr_variable_is_true("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"))
        return LDR_OK;
    return ldr_parse_endpoint(from->arena, "AWS_ENDPOINT_URL or endpoint_url", text, &url, endpoint,
                              error);
}

ldr_status ldr_aws_read_settings(ldr_arena *arena, ldr_aws_settings *settings, ldr_error *error) {
    profile from;
    LDR_TRY(read_profile(arena, &from, error));
    const char *region = setting(&from, LDR_VARIABLE("AWS_REGION", "AWS_DEFAULT_REGION"), "region");
    const char *style =
        setting(&from, LDR_VARIABLE("AWS_S3_ADDRESSING_STYLE"), "s3.addressing_style");
    *settings = (ldr_aws_settings){
        .region = region ? region : "us-east-1",
        .addressing = style ? style : "auto",
        .ca_file = setting(&from, LDR_VARIABLE("AWS_CA_BUNDLE"), "ca_bundle"),
    };
    LDR_TRY(
        read_endpoint(&from, "AWS_ENDPOINT_URL_S3", "s3.endpoint_url", &settings->endpoint, error));
    LDR_TRY(read_endpoint(&from, "AWS_ENDPOINT_URL_STS", "sts.endpoint_url",
                          &settings->sts_endpoint, error));
    if (from.out_of_memory)
        return ldr_out_of_memory(error);
    char word[64];
    ldr_copy_word(word, settings->region);
    if (!ldr_equal(word, settings->region))
        return ldr_fail(error, LDR_ERROR_USAGE, "%s is no AWS region; expected one like us-east-1",
                        settings->region);
    if (style && !ldr_equal(style, "auto") && !ldr_equal(style, "path") &&
        !ldr_equal(style, "virtual"))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "S3's addressing_style must be auto, path or virtual; found %s", style);
    return LDR_OK;
}

static const char *own_url(ldr_arena *arena, const char *service, const char *region) {
    return ldr_arena_format(arena, "https://%s.%s.amazonaws.com%s", service, region,
                            ldr_starts_with(region, "cn-") ? ".cn" : "");
}

const char *ldr_aws_sts_url(ldr_arena *arena, const ldr_aws_settings *settings) {
    return settings->sts_endpoint ? settings->sts_endpoint
                                  : own_url(arena, "sts", settings->region);
}

const char *ldr_aws_bucket_url(ldr_arena *arena, const ldr_aws_settings *settings,
                               const char *bucket) {
    const char *url =
        settings->endpoint ? settings->endpoint : own_url(arena, "s3", settings->region);
    if (!url)
        return NULL;
    const char *host = strstr(url, "//") + 2;
    bool wanted = ldr_equal(settings->addressing, "virtual") ||
                  (ldr_equal(settings->addressing, "auto") && !settings->endpoint);
    bool is_address = *host == '[' || strspn(host, "0123456789.") == strcspn(host, ":/");
    /* A certificate's wildcard covers one name, so not a bucket with dots. */
    if (wanted && !is_address && !bucket[strspn(bucket, HOST_LETTERS)])
        return ldr_arena_format(arena, "%.*s%s.%s", (int)(host - url), url, bucket, host);
    return ldr_arena_format(arena, "%s/%s", url, bucket);
}

/* The rest of a refusal may quote the credentials. */
void ldr_aws_read_refusal(const char *body, ldr_reply *reply) {
    const char *code = strstr(body, "<Code>"), *region = strstr(body, "<Region>");
    if (code)
        ldr_copy_word(reply->reason, code + strlen("<Code>"));
    if (region && !reply->region[0])
        ldr_copy_word(reply->region, region + strlen("<Region>"));
}

/* ---- A web identity, as Kubernetes gives a pod ---- */

static bool address_sts(ldr_site *site, const ldr_node *file, const char *document,
                        ldr_address *request) {
    (void)site, (void)file;
    request->url = document;
    return true;
}

static bool recover_sts(ldr_site *site, const ldr_address *request, ldr_reply *reply,
                        const char *body, ldr_progress *progress) {
    (void)site, (void)request, (void)progress;
    ldr_aws_read_refusal(body, reply);
    return ldr_equal(reply->reason, "IDPCommunicationError");
}

static ldr_status explain_sts(const ldr_site *site, const ldr_reply *reply, ldr_error *error) {
    (void)site, (void)reply;
    ldr_error_append(error, ". STS gave no credentials for the web identity: check AWS_ROLE_ARN, "
                            "that role's trust policy, and AWS_WEB_IDENTITY_TOKEN_FILE");
    return LDR_ERROR_IO;
}

static ldr_status write_form(profile *from, const char *token_path, const char **form,
                             ldr_error *error) {
    ldr_arena *arena = from->arena;
    const char *role = setting(from, LDR_VARIABLE("AWS_ROLE_ARN"), "role_arn"), *token;
    const char *session = setting(from, LDR_VARIABLE("AWS_ROLE_SESSION_NAME"), "role_session_name");
    LDR_TRY(ldr_read_setting_file(arena, ldr_path_expand(arena, token_path), &token, error));
    if (!token || !role)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the web identity in %s cannot be used: %s is missing", token_path,
                        token ? "AWS_ROLE_ARN" : "that file");
    LDR_TRY(ldr_take_secret(arena, token_path, &token, error));
    role = ldr_url_escape(arena, role, "");
    session = ldr_url_escape(arena, session ? session : "loader", "");
    token = ldr_url_escape(arena, token, "");
    *form = !role || !session || !token
                ? NULL
                : ldr_arena_format(arena,
                                   "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn=%s&"
                                   "RoleSessionName=%s&WebIdentityToken=%s",
                                   role, session, token);
    return *form ? LDR_OK : ldr_out_of_memory(error);
}

static ldr_status ask_sts(ldr_arena *arena, const ldr_site *site, const char *url, const char *form,
                          ldr_progress *progress, ldr_aws_credentials *credentials,
                          ldr_error *error) {
    static const ldr_service service = {
        .address = address_sts, .recover = recover_sts, .explain = explain_sts};
    ldr_site sts = {.remote = site->remote,
                    .service = &service,
                    .named = site->named,
                    .ca_file = site->ca_file,
                    .timeout = site->timeout};
    ldr_fetch fetch = {.site = &sts, .document = url, .form = form};
    ldr_xml xml = {0};
    ldr_status status =
        url ? ldr_fetch_all(&fetch, 1, 1, progress, error) : ldr_out_of_memory(error);
    if (status == LDR_OK && !ldr_read_xml(arena, fetch.body.items, fetch.body.count, &xml))
        status = ldr_out_of_memory(error);
    ldr_fetch_end(&fetch);
    LDR_TRY(status);
    *credentials = (ldr_aws_credentials){ldr_xml_text(&xml, "AccessKeyId"),
                                         ldr_xml_text(&xml, "SecretAccessKey"),
                                         ldr_xml_text(&xml, "SessionToken")};
    if (credentials->key && credentials->secret)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_IO,
                    "%s answered without credentials. Check AWS_ENDPOINT_URL_STS", url);
}

/* ---- Credentials ---- */

/* Going on without them would read as someone else, or as no one. */
static ldr_status refuse_other_ways(profile *from, bool has_keys, ldr_error *error) {
    static const char *const ways[] = {"role_arn", "sso_session", "sso_start_url", "login_session",
                                       "credential_process"};
    for (size_t i = 0; i < (has_keys ? 1 : LDR_COUNT(ways)); i++)
        if (stated(from, ways[i]))
            return ldr_fail(
                error, LDR_ERROR_USAGE,
                "the AWS profile %s gets its credentials by %s, which is not supported. "
                "Run this first: eval \"$(aws configure export-credentials --format "
                "env)\"",
                from->name, ways[i]);
    return LDR_OK;
}

static ldr_status find_credentials(profile *from, const ldr_site *site,
                                   const ldr_aws_settings *settings, ldr_progress *progress,
                                   ldr_aws_credentials *found, ldr_error *error) {
    *found = (ldr_aws_credentials){LDR_VARIABLE("AWS_ACCESS_KEY_ID"),
                                   LDR_VARIABLE("AWS_SECRET_ACCESS_KEY"),
                                   LDR_VARIABLE("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")};
    if (found->key)
        return LDR_OK;
    const char *form, *token_path = setting(from, LDR_VARIABLE("AWS_WEB_IDENTITY_TOKEN_FILE"),
                                            "web_identity_token_file");
    /* As for AWS's clients, a role that is assumed from another comes before the pod's own. */
    if (stated(from, "source_profile") || stated(from, "credential_source"))
        LDR_TRY(refuse_other_ways(from, true, error));
    if (token_path) {
        LDR_TRY(write_form(from, token_path, &form, error));
        return ask_sts(from->arena, site, ldr_aws_sts_url(from->arena, settings), form, progress,
                       found, error);
    }
    /* A token or a secret in the other file belongs to another key. */
    place keys = section_with(from, "aws_access_key_id");
    *found = (ldr_aws_credentials){value_in(from, keys.text, keys.name, "aws_access_key_id"),
                                   value_in(from, keys.text, keys.name, "aws_secret_access_key"),
                                   value_in(from, keys.text, keys.name, "aws_session_token")};
    return refuse_other_ways(from, found->key, error);
}

ldr_status ldr_aws_read_credentials(ldr_arena *arena, const ldr_site *site,
                                    const ldr_aws_settings *settings, ldr_progress *progress,
                                    ldr_aws_credentials *credentials, ldr_error *error) {
    profile from;
    ldr_aws_credentials found;
    *credentials = (ldr_aws_credentials){0};
    if (ldr_variable_is_true("AWS_NO_SIGN_REQUEST"))
        return LDR_OK;
    LDR_TRY(read_profile(arena, &from, error));
    LDR_TRY(find_credentials(&from, site, settings, progress, &found, error));
    if (from.out_of_memory)
        return ldr_out_of_memory(error);
    if (!found.key)
        return LDR_OK;
    if (!found.secret)
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "the AWS access key has no secret: set AWS_SECRET_ACCESS_KEY, or "
                        "aws_secret_access_key in the profile");
    LDR_TRY(ldr_take_secret(arena, "the AWS access key", &found.key, error));
    LDR_TRY(ldr_take_secret(arena, "the AWS secret key", &found.secret, error));
    if (found.token)
        LDR_TRY(ldr_take_secret(arena, "the AWS session token", &found.token, error));
    *credentials = found;
    return LDR_OK;
}
