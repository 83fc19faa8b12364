// Calls the example model through the Open Inference Protocol, and an op through tensorpier's own service.
// The stubs need protoc, protoc-gen-go and protoc-gen-go-grpc.
//
//	go mod init tensorpier && go generate && go mod tidy
//	go run . localhost:8001
package main

//go:generate protoc -I ../../proto --go_out=module=tensorpier:. --go-grpc_out=module=tensorpier:. inference/inference.proto tensorpier/v1/accelerator.proto

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"tensorpier/inference"
	tensorpierv1 "tensorpier/v1"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	check(err)
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if key := os.Getenv("TENSORPIER_KEY"); key != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
	}

	colours, err := inference.NewGRPCInferenceServiceClient(connection).ModelInfer(ctx, &inference.ModelInferRequest{
		ModelName: "colours",
		Inputs: []*inference.ModelInferRequest_InferInputTensor{{
			Name:     "rgb",
			Datatype: "FP32",
			Shape:    []int64{1, 3},
			Contents: &inference.InferTensorContents{Fp32Contents: []float32{250, 150, 20}},
		}},
		Outputs: []*inference.ModelInferRequest_InferRequestedOutputTensor{{Name: "name"}},
	})
	check(err)
	fmt.Println(string(colours.RawOutputContents[0][4:])) // a string follows its 4-byte length

	accelerator := tensorpierv1.NewAcceleratorClient(connection)
	var scores bytes.Buffer
	check(binary.Write(&scores, binary.LittleEndian, []float32{0.1, 0.9, 0.3}))
	top, err := accelerator.RunOp(ctx, &tensorpierv1.OpRequest{
		Op:         "topk",
		Inputs:     []*tensorpierv1.Tensor{{Datatype: "FP32", Shape: []int64{3}, Data: scores.Bytes()}},
		ParamsJson: `{"k": 2}`,
	})
	check(err)
	indices := make([]int32, 2)
	check(binary.Read(bytes.NewReader(top.Outputs[1].Data), binary.LittleEndian, indices))
	fmt.Println(indices)

	var trailer metadata.MD
	_, err = accelerator.RunOp(ctx, &tensorpierv1.OpRequest{Op: "topk"}, grpc.Trailer(&trailer))
	fmt.Println(trailer.Get("odla-status"), status.Convert(err).Message())
}
