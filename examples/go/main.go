// Streams a chat, and reads a typed error. It needs buf, protoc-gen-go and protoc-gen-go-grpc.
//
//	cd examples/go && buf generate && go mod tidy && go run . localhost:50051
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	pb "tokenwire/v1"
)

func main() {
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	chat := pb.NewChatServiceClient(connection)

	question, limit := "Why is the sky blue?", int32(40)
	stream, err := chat.ChatStream(context.Background(), &pb.ChatRequest{
		Messages: []*pb.Message{{Role: "user", Content: &question}},
		Sampling: &pb.SamplingParams{MaxTokens: &limit},
	})
	for err == nil {
		var chunk *pb.ChatChunk
		if chunk, err = stream.Recv(); err == nil {
			fmt.Print(chunk.Text)
		}
	}
	if err != io.EOF {
		log.Fatal(err)
	}

	_, err = chat.Chat(context.Background(), &pb.ChatRequest{})
	for _, detail := range status.Convert(err).Details() {
		if bad, ok := detail.(*errdetails.BadRequest); ok {
			fmt.Printf("\n%s: %s\n", status.Code(err), bad.FieldViolations[0].Field)
		}
	}
}
