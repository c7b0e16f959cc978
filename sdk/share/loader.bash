# bash completion for loader. Commands and options come from its --help, so they are never stale.
_loader() {
    local program=$1 current=$2 previous=$3 command="" word words=""
    local commands
    commands=$("$program" --help | sed -n '/^Commands/,/^$/s/^  \([a-z][a-z]*\).*/\1/p' | sort -u)
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ -z $command && $'\n'$commands$'\n' == *$'\n'"$word"$'\n'* ]] && command=$word
    done
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

    case $previous in
    --layout) words="fused hf vllm transformers gguf raw" ;;
    --dtype) words="auto fp32 fp16 bf16" ;;
    --device) words="auto cpu cuda local" ;;
    --io) words="auto direct buffered" ;;
    --quantize) words="none fp8 fp8-block q8_0 q4_0" ;;
    --checksums) words="auto all none" ;;
    --format) words="safetensors gguf paddle" ;;
    --plugin) words=$("$program" plugins 2>/dev/null | sed -n 's/^\([a-z0-9][^ ]*\) .*/\1/p') ;;
    plugins) words="new check" ;;
    serve) words="list unload" ;;
    esac
    if [[ $current == -* ]]; then
        words=$("$program" ${command:+"$command"} --help | sed -n 's/^  \(--[a-z0-9-]*\).*/\1/p')
    elif [[ -z $words && -z $command && $previous != --* ]]; then
        words=$commands
        compopt -o plusdirs 2>/dev/null
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}
complete -o default -F _loader loader
