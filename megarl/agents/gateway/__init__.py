"""The gateway, which serves OpenAI's and Anthropic's APIs to an agent, and records each turn's tokens.

An agent sends and receives text, but training needs the token ids that were sampled, with their logprobs,
routes and policy versions. So the gateway applies the chat template and tokenises by itself, and the servers
see only ids. Each episode has its own API key, by which its requests are recognised.

    POST /v1/chat/completions, /v1/responses or /v1/messages   server.py
      | find the episode by its key                            episodes.py
      | validate the request, and normalise its messages       apis/
      | render the messages with the chat template             turns.py, which runs all steps from here
      | reuse the ids of earlier turns that the text repeats   trie.py
      | tokenise the rest                                      text.py
      | generate on SGLang                                     `InferenceClient`
      | decode, up to a stop token or stop string              text.py
      | parse tool calls                                       tools.py
      | store the turn                                         trie.py
      | if it misses tool_choice or the format, answer again   demands.py
      v
    the reply, whole or as a stream

When the episode ends, each leaf of its trie becomes one training sequence.
"""
