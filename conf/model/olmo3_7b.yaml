name: allenai/Olmo-3-7B-Instruct
