"""Acting and saved policies. Nothing here imports training code."""
