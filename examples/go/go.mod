module tokenwire

go 1.19
