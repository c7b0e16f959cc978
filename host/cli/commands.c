/* The tables of commands and flags, which drive both parsing and help. */
#include "cli.h"

enum { OPENS = CLI_PLUGINS | CLI_MODEL | CLI_RANKS, READS = CLI_READING | CLI_LOADING };

const cli_command cli_commands[] = {
    {"load", "MODEL", 1, 1, OPENS | READS | CLI_PLACING, cli_load,
     "load into memory; report what, where and how fast", "MODEL --dtype fp16 --profile"},
    {"export", "MODEL --out DIR", 1, 1, OPENS | READS | CLI_EXPORT, cli_export,
     "write what a load would hold", "MODEL --tp 4 --out ranks"},
    {"plan", "MODEL", 1, 1, OPENS | CLI_PLACING | CLI_PLAN, cli_plan,
     "show the placement; reads no weights", "MODEL --max-memory 0=24GiB,1=8GiB"},
    {"summary", "MODEL", 1, 1, OPENS | CLI_SUMMARY, cli_summary,
     "show the parameter table; reads no weights", "MODEL --depth 4 --tp 2"},
    {"verify", "MODEL", 1, 1, CLI_READING, cli_verify,
     "read everything; check checksums, NaN and infinity", "MODEL"},
    {"config", "", 0, 0, 0, cli_config, "show the settings in force and their sources",
     "--config ds_config.json --pp 2"},
    {"plugins", "", 0, 0, CLI_PLUGINS, cli_plugins, "list the plugins", "--plugin-dir my-plugins"},
    {"plugins new", "NAME", 1, 1, 0, cli_plugins_new, "write a plugin project to start from",
     "acme"},
    {"plugins check", "FILE [MODEL]", 1, 2, 0, cli_plugins_check,
     "check a plugin, and its fit to a model", "./acme.so MODEL"},
    {"serve", "", 0, 0, CLI_SERVE | CLI_PLUGINS | CLI_READING, cli_serve,
     "keep models resident for other processes",
     "--socket /tmp/loader.sock --root /models --max-memory 0=70GiB"},
    {"serve list", "", 0, 0, CLI_CLIENT, cli_serve_list, "list a running server's models",
     "--server /tmp/loader.sock"},
    {"serve unload", "NAME", 1, 1, CLI_CLIENT, cli_serve_unload,
     "have a running server let go of a model", "llama --server /tmp/loader.sock"},
    {0},
};

const cli_flag cli_flags[] = {
    {"plugin", "NAME|FILE", CLI_MODEL, "the model's family; detected by default", false},
    {"plugin-dir", "DIR", CLI_PLUGINS, "look for plugins here first; repeatable", false},
    {"layout", "LAYOUT", CLI_MODEL, "fused, hf, vllm, transformers, raw, or a layout file", false},
    {"dtype", "DTYPE", CLI_MODEL, "auto (as stored), fp32, fp16 or bf16", false},
    {"lora", "DIR", CLI_MODEL, "merge a PEFT adapter", false},
    {"allow-unused", NULL, CLI_MODEL, "only warn of stored tensors that nothing uses", false},

    {"tp", "N", CLI_RANKS, "split each layer across N ranks", false},
    {"pp", "N", CLI_RANKS, "split the layers into N stages", false},
    {"ep", "N", CLI_RANKS, "deal whole experts to N groups of the tp ranks", false},
    {"dp", "N", CLI_RANKS, "replicas of those ranks", false},
    {"rank", "R", CLI_RANKS, "only this rank; default: the launcher's, or all", false},

    {"device", "DEVICE", CLI_PLACING, "auto, cpu, cuda, cuda:0,2 or local", false},
    {"max-memory", "BUDGETS", CLI_PLACING, "as in 0=24GiB,1=8GiB,cpu=64GiB", false},
    {"reserve", "SIZE", CLI_PLACING, "keep this much free on each device", false},
    {"context", "TOKENS", CLI_PLACING, "or keep room for a key/value cache this long", false},
    {"batch", "N", CLI_PLACING, "sequences in that cache (1)", false},
    {"shareable", NULL, CLI_PLACING, "use memory that other processes can attach to", false},

    {"io", "MODE", CLI_READING, "auto, direct or buffered", false},
    {"checksums", "WHICH", CLI_READING, "auto, all (also the hub's SHA-256) or none", false},
    {"cache", NULL, CLI_READING, "keep files of an hf:// model in the hub's cache", false},
    {"threads", "N", CLI_READING, "threads to use; default: by the usable cores", false},
    {"root", "DIR|URL", CLI_READING, "read no model file outside it; repeatable", false},
    {"allow-overflow", NULL, CLI_LOADING, "only warn of values that a cast makes infinite", false},
    {"server", "SOCKET", CLI_LOADING | CLI_CLIENT,
     "use the `loader serve` that runs at this socket", false},
    {"name", "NAME", CLI_LOADING, "in place of MODEL: what that name holds on the server", false},
    {"profile", NULL, CLI_LOADING, "show each stage's time, and the bottleneck", true},

    {"out", "DIR", CLI_EXPORT, "where to write", true},
    {"format", "FORMAT", CLI_EXPORT, "safetensors (default) or paddle", false},
    {"max-shard-size", "SIZE", CLI_EXPORT, "start another file past this size (5GB)", false},
    {"force", NULL, CLI_EXPORT, "replace an earlier export", false},

    {"peft", NULL, CLI_PLAN, "name the device map's modules as peft does", false},

    {"depth", "N", CLI_SUMMARY, "levels of modules (3); -1 is all", false},
    {"zero3", "W", CLI_SUMMARY, "count per device under ZeRO-3 on W ranks", false},
    {"input-shape", "B,T", CLI_SUMMARY, "show sizes in and out for B sequences of T tokens", false},

    {"socket", "PATH", CLI_SERVE, "the Unix socket to listen on", true},
    {"socket-mode", "MODE", CLI_SERVE, "who may connect (0600)", true},
    {"metrics-listen", "[HOST:]PORT", CLI_SERVE, "serve /metrics, /healthz and /readyz on TCP",
     true},
    {"max-loads", "N", CLI_SERVE, "loads that run at once, and opens (4)", true},
    {"max-models", "N", CLI_SERVE, "names of models (256)", true},
    {"max-clients", "N", CLI_SERVE, "attached clients (1024)", true},
    {"max-connections", "N", CLI_SERVE, "other connections (256)", true},
    {"max-request-bytes", "N", CLI_SERVE, "the largest body of a request (1048576)", true},
    {"idle-timeout", "SECONDS", CLI_SERVE, "close a connection that stalls (30)", true},

    {"config", "X", CLI_GENERAL, "settings from a file, {text} or base64; repeatable", false},
    {"json", NULL, CLI_GENERAL, "print one JSON object, and nothing else, on stdout", true},
    {"help", NULL, CLI_GENERAL, "show this help", true},
    {"version", NULL, CLI_GENERAL, "show the version", true},
    {0},
};
