"""From datasets, on disk or on the Hub, to checked episodes and the facts about them."""
