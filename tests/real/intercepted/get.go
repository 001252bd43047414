// Prints the status and the peer of a GET.
package main

import (
	"fmt"
	"net/http"
	"net/http/httptrace"
	"os"
)

func main() {
	request, _ := http.NewRequest("GET", os.Args[1], nil)
	peer := ""
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) { peer = got.Conn.RemoteAddr().String() }}
	response, err := http.DefaultClient.Do(request.WithContext(httptrace.WithClientTrace(request.Context(), trace)))
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(response.StatusCode, peer)
}
