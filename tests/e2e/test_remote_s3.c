/* Where S3's credentials, regions and addresses come from. The peers' tests check the signatures
 * themselves, against a real store. */
#include "host/storage/remote/aws.h"
#include "tests/support/remote.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The key and the region that a load signs with, as "KEY REGION". */
static const char *signer(const origin *store) {
    ck_assert(truncate(store->log, 0) == 0);
    assert_loads_as("s3://m", "m", "");
    char key[64] = "", region[64] = "";
    const char *found = strstr(read_file(store->log, NULL), "Credential=");
    if (found)
        ck_assert(sscanf(found, "Credential=%63[^/]/%*[0-9]/%63[^/]/s3/", key, region) == 2);
    return found ? text_of("%s %s", key, region) : "anonymous";
}

START_TEST(credentials_are_found_in_the_order_of_aws_clients) {
    const origin *store = start_services(NULL);
    write_small_model("m", 1);
    ck_assert_str_eq(signer(store), "anonymous");
    write_text("home/.aws/config", "[default]\naws_access_key_id=CONFIG\naws_secret_access_key=s\n"
                                   "region = eu-west-1\n"
                                   "[profile work]\nregion = ap-south-1\n");
    ck_assert_str_eq(signer(store), "CONFIG eu-west-1");
    write_text("home/.aws/credentials",
               "\xEF\xBB\xBF[default]\r\n# mine\r\nAWS_ACCESS_KEY_ID = "
               "FILE\r\naws_secret_access_key = s\r\n\r\n"
               "[work]\r\n  aws_access_key_id = WORK\r\n  aws_secret_access_key = s\r\n"
               "  aws_session_token = a+b/c=\r\n");
    ck_assert_str_eq(signer(store), "FILE eu-west-1");
    setenv("AWS_PROFILE", "work", 1);
    ck_assert_str_eq(signer(store), "WORK ap-south-1");
    assert_contains(read_file(store->log, NULL), "x-amz-security-token: a+b/c=\r\n");
    assert_contains(read_file(store->log, NULL), ";x-amz-security-token, Signature=");
    setenv("AWS_ACCESS_KEY_ID", "VARIABLE", 1);
    assert_fails(load_status("s3://m", ""), LDR_ERROR_USAGE, "AWS_SECRET_ACCESS_KEY");
    setenv("AWS_SECRET_ACCESS_KEY", "s", 1);
    setenv("AWS_REGION", "us-west-2", 1);
    ck_assert_str_eq(signer(store), "VARIABLE us-west-2");
    ck_assert(!strstr(read_file(store->log, NULL), "security-token"));
    setenv("AWS_NO_SIGN_REQUEST", "yes", 1);
    ck_assert_str_eq(signer(store), "anonymous");
}
END_TEST

START_TEST(a_key_goes_with_the_token_of_its_own_file) {
    const origin *store = start_services(NULL);
    write_small_model("m", 1);
    write_text("home/.aws/config", "[default]\naws_access_key_id=OLD\naws_secret_access_key=s\n"
                                   "aws_session_token=old\n");
    write_text("home/.aws/credentials",
               "[default]\naws_access_key_id=NEW\naws_secret_access_key=s\n");
    ck_assert_str_eq(signer(store), "NEW us-east-1");
    ck_assert(!strstr(read_file(store->log, NULL), "security-token"));
}
END_TEST

START_TEST(a_key_in_quotes_is_named) {
    const origin *store = start_services(NULL);
    write_text("home/.aws/credentials",
               "[default]\naws_access_key_id=K\naws_secret_access_key=\"s\"\n");
    assert_fails(load_status("s3://m", ""), LDR_ERROR_USAGE, "secret key is in quotes");
    ck_assert_int_eq(store->requests, 0);
}
END_TEST

START_TEST(what_is_not_supported_is_said) {
    const origin *store = start_services(NULL);
    write_text("home/.aws/config",
               "[profile a]\nsso_session = x\n[profile b]\ncredential_process = x\n"
               "[profile c]\nrole_arn = x\nsource_profile = b\n");
    static const char *const cases[][2] = {{"a", "sso_session, which is not supported"},
                                           {"b", "credential_process, which is not supported"},
                                           {"c", "role_arn, which is not supported"},
                                           {"d", "profile d is in neither"}};
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        setenv("AWS_PROFILE", cases[i][0], 1);
        assert_fails(load_status("s3://m", ""), LDR_ERROR_USAGE, cases[i][1]);
    }
    ck_assert_int_eq(store->requests, 0);
}
END_TEST

/* STS numbers its sessions. The first expires when the weights are asked for. */
static void act_as_sts(origin_exchange *exchange) {
    if (strcmp(exchange->path, "/sts") != 0) {
        if (!strstr(exchange->request, "Credential=ROLE/"))
            answer_with(exchange, 403, "<Error><Code>InvalidAccessKeyId</Code></Error>", "%s", "");
        else if (asks_for_weights(exchange) && strstr(exchange->request, "token: session&1\r"))
            answer_with(exchange, 400, "<Error><Code>ExpiredToken</Code></Error>", "%s", "");
    } else if (strstr(exchange->request,
                      "\r\n\r\nAction=AssumeRoleWithWebIdentity&Version=2011-06-15&"
                      "RoleArn=arn%3Aaws%3Aiam%3A%3A1%3Arole%2Fr&"
                      "RoleSessionName=loader&WebIdentityToken=e.y%2BJ")) {
        answer_with(exchange, 200, "", "%s", "");
        snprintf(exchange->body, sizeof exchange->body,
                 "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
                 "<SessionToken>session&amp;%d</SessionToken><SecretAccessKey>s</SecretAccessKey>"
                 "<AccessKeyId>ROLE</AccessKeyId></Credentials></AssumeRoleWithWebIdentityResult>"
                 "</AssumeRoleWithWebIdentityResponse>",
                 ++exchange->origin->stage);
    } else {
        answer_with(
            exchange, 400,
            "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>", "%s",
            "");
    }
}

START_TEST(a_web_identity_is_exchanged_and_renewed) {
    const origin *store = start_services(act_as_sts);
    write_larger_model("m", 1);
    setenv("AWS_ENDPOINT_URL_STS", text_of("%s/sts", store->url), 1);
    setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/r", 1);
    setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token", 1);
    assert_fails(load_status("s3://m", ""), LDR_ERROR_USAGE, "that file is missing");
    write_text("token", "stale");
    assert_fails(load_status("s3://m", ""), LDR_ERROR_IO, "HTTP 400 InvalidIdentityToken");
    write_text("token", "e.y+J\n");
    assert_loads_as("s3://m", "m", "");
    ck_assert_int_eq(store->stage, 2);
    write_text("home/.aws/config", "[default]\nrole_arn = another\nsource_profile = pod\n");
    assert_fails(load_status("s3://m", ""), LDR_ERROR_USAGE, "role_arn, which is not supported");
}
END_TEST

static void live_in_ireland(origin_exchange *exchange) {
    if (strstr(exchange->request, "/eu-west-1/s3/"))
        return;
    if (exchange->origin->stage)
        answer_with(exchange, 301, "<Error><Code>PermanentRedirect</Code></Error>",
                    "x-amz-bucket-region: eu-west-1\r\n");
    else
        answer_with(
            exchange, 400,
            "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>",
            "%s", "");
}

START_TEST(the_bucket_says_its_region) {
    start_services(live_in_ireland)->stage = _i;
    write_small_model("m", 1);
    setenv("AWS_ACCESS_KEY_ID", "k", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "s", 1);
    assert_loads_as("s3://m", "m", "");
}
END_TEST

static void forbid(origin_exchange *exchange) {
    if (exchange->origin->stage || !exchange->ranged ||
        access(exchange->path + strlen("/s3/"), F_OK))
        answer_with(exchange, 403, "<Error><Code>AccessDenied</Code></Error>", "%s", "");
}

START_TEST(a_bucket_that_cannot_be_listed_has_the_usual_names) {
    origin *store = start_services(forbid);
    write_larger_model("m", 1);
    write_small_model("m/small", 1);
    assert_loads_as("s3://m", "m", "");
    assert_loads_as("s3://m/small/model.safetensors", "m/small", "");
    store->stage = 1;
    assert_fails(load_status("s3://m", ""), LDR_ERROR_IO, "No credentials were found");
    assert_fails(load_status("s3://m/small", ""), LDR_ERROR_IO, "HTTP 403");
}
END_TEST

static void list_for_ever(origin_exchange *exchange) {
    answer_with(exchange, 200,
                exchange->origin->stage
                    ? "<html>Welcome</html>"
                    : "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>x"
                      "</NextContinuationToken></ListBucketResult>",
                "%s", "");
}

START_TEST(a_listing_that_is_wrong_is_an_error) {
    origin *store = start_services(list_for_ever);
    assert_fails(load_status("s3://m", ""), LDR_ERROR_IO, "does not end");
    store->stage = 1;
    assert_fails(load_status("s3://m", ""), LDR_ERROR_IO, "not S3's");
    start_services(NULL);
    assert_fails(load_status("s3://m", ""), LDR_ERROR_NOT_FOUND, "HTTP 404 NoSuchBucket");
}
END_TEST

static void take_bucket_from_host(origin_exchange *exchange) {
    char *key = strdup(exchange->path);
    if (key && strstr(exchange->request, "Host: m.localhost:"))
        snprintf(exchange->path, sizeof exchange->path, "/s3/m%s", key);
    free(key);
}

START_TEST(a_profile_may_name_the_endpoint_and_the_style) {
    const origin *store = start_services(take_bucket_from_host);
    write_small_model("m", 1);
    write_text("config", text_of("[default]\nservices = mine\ns3 =\n  addressing_style = virtual\n"
                                 "[services mine]\ns3 =\n  endpoint_url = http://localhost:%d\n",
                                 store->port));
    setenv("AWS_CONFIG_FILE", "config", 1);
    unsetenv("AWS_ENDPOINT_URL");
    /* Were the endpoint missed, the load would go to AWS. */
    ldr_arena arena = {0};
    ldr_aws_settings settings;
    assert_ok(ldr_aws_read_settings(&arena, &settings, &test_error));
    ck_assert_str_eq(ldr_aws_bucket_url(&arena, &settings, "m"),
                     text_of("http://m.localhost:%d", store->port));
    ldr_arena_free(&arena);
    assert_loads_as("s3://m", "m", "");
    assert_contains(read_file(store->log, NULL), "GET /model.safetensors HTTP");
}
END_TEST

/* As strings only. */
START_TEST(the_addresses_are_those_of_aws) {
    static const char *const cases[][5] = {
        {"us-east-1", NULL, "auto", "my-models", "https://my-models.s3.us-east-1.amazonaws.com"},
        {"eu-west-1", NULL, "auto", "my.models", "https://s3.eu-west-1.amazonaws.com/my.models"},
        {"eu-west-1", NULL, "auto", "My_Models", "https://s3.eu-west-1.amazonaws.com/My_Models"},
        {"eu-west-1", NULL, "path", "abc", "https://s3.eu-west-1.amazonaws.com/abc"},
        {"cn-north-1", NULL, "auto", "abc", "https://abc.s3.cn-north-1.amazonaws.com.cn"},
        {"auto", "http://localhost:9000", "auto", "abc", "http://localhost:9000/abc"},
        {"auto", "http://127.0.0.1:9000", "virtual", "abc", "http://127.0.0.1:9000/abc"},
    };
    ldr_arena arena = {0};
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        ldr_aws_settings settings = {
            .region = cases[i][0], .endpoint = cases[i][1], .addressing = cases[i][2]};
        ck_assert_str_eq(ldr_aws_bucket_url(&arena, &settings, cases[i][3]), cases[i][4]);
    }
    ck_assert_str_eq(ldr_aws_sts_url(&arena, &(ldr_aws_settings){.region = "eu-west-1"}),
                     "https://sts.eu-west-1.amazonaws.com");
    ldr_arena_free(&arena);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, credentials_are_found_in_the_order_of_aws_clients);
    tcase_add_test(tests, a_key_goes_with_the_token_of_its_own_file);
    tcase_add_test(tests, a_key_in_quotes_is_named);
    tcase_add_test(tests, what_is_not_supported_is_said);
    tcase_add_test(tests, a_web_identity_is_exchanged_and_renewed);
    tcase_add_loop_test(tests, the_bucket_says_its_region, 0, 2);
    tcase_add_test(tests, a_bucket_that_cannot_be_listed_has_the_usual_names);
    tcase_add_test(tests, a_listing_that_is_wrong_is_an_error);
    tcase_add_test(tests, a_profile_may_name_the_endpoint_and_the_style);
    tcase_add_test(tests, the_addresses_are_those_of_aws);
}
