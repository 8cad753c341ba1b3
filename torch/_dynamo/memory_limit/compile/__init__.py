"""From a Dynamo graph and a plan to code, and what lets that code run again."""
