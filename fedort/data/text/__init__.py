"""Text as data: tokenizers, chats, and the arrays that a language model takes."""
