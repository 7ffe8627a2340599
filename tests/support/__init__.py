"""Real servers and processes, engine stand-ins and naive models, for every test folder."""
