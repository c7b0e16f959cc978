#compdef loader
# zsh completion for loader. Commands and options come from its --help, so they are never stale.

local line section state
local -a commands options match mbegin mend
local -A values=(
  --layout '(fused hf vllm transformers gguf raw)'
  --dtype '(auto fp32 fp16 bf16)'
  --device '(auto cpu cuda local)'
  --io '(auto direct buffered)'
  --quantize '(none fp8 fp8-block q8_0 q4_0)'
  --checksums '(auto all none)'
  --format '(safetensors gguf paddle)'
)

for line in ${(f)"$(_call_program help $words[1] --help)"}; do
  if [[ $line != ' '* ]]; then
    section=$line
  elif [[ $section == Commands* && $line =~ '^  ([a-z]+)' ]]; then
    commands+=($match[1])
  elif [[ $line =~ '^  (--[a-z0-9-]+) ([A-Z][^ ]*)? *(.*)' ]]; then
    local help="[${match[3]//(#m)[\[\]:]/\\$MATCH}]"
    if [[ -n $match[2] ]]; then
      options+=("*$match[1]=$help:${match[2]//:/\\:}:${values[$match[1]]:-_files}")
    else
      options+=("$match[1]$help")
    fi
  fi
done

_arguments $options '1: :->command' '*: :->operand' && return
case $state in
  command) _alternative "commands:command:(${(u)commands})" 'files:model:_files' ;;
  operand)
    case $words[CURRENT-1] in
      plugins) compadd new check ;;
      serve) compadd list unload ;;
      *) _files ;;
    esac ;;
esac
