"""Short names for GGUF files of the Hub."""

# Each preset's repository and file, without their suffixes `-GGUF` and `.gguf`.
_ROWS = """
gemma4-e2b-q4_0            ggml-org/gemma-4-E2B-it                  gemma-4-E2B-it-Q4_0
gemma4-e2b-q8_0            ggml-org/gemma-4-E2B-it                  gemma-4-E2B-it-Q8_0
gemma4-e4b-q4_0            ggml-org/gemma-4-E4B-it                  gemma-4-E4B-it-Q4_0
gemma4-e4b-q8_0            ggml-org/gemma-4-E4B-it                  gemma-4-E4B-it-Q8_0
gemma4-e2b-mtp-f16         unsloth/gemma-4-E2B-it                   MTP/mtp-gemma-4-E2B-it-F16
gemma4-26b-a4b-q4_0        ggml-org/gemma-4-26B-A4B-it              gemma-4-26B-A4B-it-Q4_0
gemma3-270m-q8_0           ggml-org/gemma-3-270m-it                 gemma-3-270m-it-Q8_0
gemma3-1b-q4_0             unsloth/gemma-3-1b-it                    gemma-3-1b-it-Q4_0
gemma2-2b-q4_0             second-state/gemma-2-2b-it               gemma-2-2b-it-Q4_0
qwen3-0.6b-q8_0            Qwen/Qwen3-0.6B                          Qwen3-0.6B-Q8_0
qwen3-1.7b-q8_0            Qwen/Qwen3-1.7B                          Qwen3-1.7B-Q8_0
qwen3-30b-a3b-q4_k_m       unsloth/Qwen3-30B-A3B                    Qwen3-30B-A3B-Q4_K_M
qwen3.5-0.8b-q8_0          unsloth/Qwen3.5-0.8B-MTP                 Qwen3.5-0.8B-Q8_0
qwen3.6-35b-a3b-q4_0       bartowski/Qwen_Qwen3.6-35B-A3B           Qwen_Qwen3.6-35B-A3B-Q4_0
qwen2.5-0.5b-q8_0          Qwen/Qwen2.5-0.5B-Instruct               qwen2.5-0.5b-instruct-q8_0
r1-distill-qwen-1.5b-q4_0  bartowski/DeepSeek-R1-Distill-Qwen-1.5B  DeepSeek-R1-Distill-Qwen-1.5B-Q4_0
r1-distill-llama-8b-q4_0   unsloth/DeepSeek-R1-Distill-Llama-8B     DeepSeek-R1-Distill-Llama-8B-Q4_0
llama3.2-1b-q4_0           bartowski/Llama-3.2-1B-Instruct          Llama-3.2-1B-Instruct-Q4_0
phi4-mini-q4_k_m           unsloth/Phi-4-mini-instruct              Phi-4-mini-instruct-Q4_K_M
phi3.5-mini-q4_0           bartowski/Phi-3.5-mini-instruct          Phi-3.5-mini-instruct-Q4_0
smollm3-3b-q4_0            bartowski/HuggingFaceTB_SmolLM3-3B       HuggingFaceTB_SmolLM3-3B-Q4_0
smollm2-360m-q8_0          bartowski/SmolLM2-360M-Instruct          SmolLM2-360M-Instruct-Q8_0
granite3.3-2b-q4_0         ibm-granite/granite-3.3-2b-instruct      granite-3.3-2b-instruct-Q4_0
olmo2-1b-q4_0              allenai/OLMo-2-0425-1B-Instruct          OLMo-2-0425-1B-Instruct-Q4_0
olmoe-1b-7b-q4_0           allenai/OLMoE-1B-7B-0125-Instruct        OLMoE-1B-7B-0125-Instruct-Q4_0
"""  # noqa: E501

PRESETS = {
    name: (f"{repository}-GGUF", f"{file}.gguf")
    for name, repository, file in map(str.split, _ROWS.strip().splitlines())
}
