"""Records to conversations, and conversations to rows of tokens in which only the replies are targets."""
